"""The sidecar: the sockets, files and timers around the ledger. Run as `python -m stagewire.agent`.

One event loop owns the ledger. The only threads are the Stream engine's, which touch bytes alone.
"""
