"""Who holds each payload, and what happens to it next. Every delivery decision is made here.

The ledger does no I/O and reads no clock of its own: the agent feeds it messages and ticks, and it
answers through the small interfaces in `interfaces`. So tests drive it on virtual time.

`pool.states` lists what can happen to a payload. Start reading at `pod.Ledger`, which passes each
event to the `Outbox` or the `Inbox` of its edge.
"""
