"""How a large payload's bytes cross the network. The ledger sees only `SenderLink.fetch`."""
