"""The stage runtime: requests that pass from a caller through handlers, and back.

    Caller ─ offer ─► Stage ─ offer ─► Stage ─ stream, by the request's key ─► the same Caller

Each hop is an offer that its sender keeps until the handler has output something. If the output
is chunks, the offer is only a header, and a stream follows it. A failure travels onward as a note
in place of the output, until it reaches the caller. Only the caller calls a request off.

`branches` says how the caller and the joins account for a request that takes several edges.
"""
