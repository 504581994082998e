"""How a large payload's bytes reach a receiver. The ledger sees only `SenderLink`."""
