"""How a large payload's bytes reach a receiver.

Stream and shared memory run in the agent, whose ledger sees only `SenderLink`. The one-sided
engines run in the rank that owns the memory, which sees only `one_sided.Engine`.
"""
