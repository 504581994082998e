"""The stage runtime: requests that pass from a Caller through handlers, and back.

    Caller ─ offer ─► Stage ─ offer ─► Stage ─ reply, to the Caller's pod ─► the same Caller

Each hop is an offer that its sender keeps until the handler has output something. If the output is
chunks, the offer has no value, and a stream follows it. A reply is one payload, or a stream. A
failure travels onward in place of the output, until it reaches the Caller. Only the Caller cancels,
and only it replays a request that is lost.

`calling` is the Caller, and `serving` the Stage. Both send through `outputs`, with `notes`.
`branches` says how the Caller and the joins account for a request that takes several edges,
and `forks` decides which it takes.
"""
