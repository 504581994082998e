"""The stage runtime: requests that pass from a Caller through handlers, and back.

    Caller ─ offer ─► Stage ─ offer ─► Stage ─ reply, to the Caller's pod ─► the same Caller

Each hop is an offer that its sender keeps until the handler has output something. If the output is
chunks, the offer has no value, and a stream follows it. A reply is one payload, or a stream. A
failure travels onward in place of the output, until it reaches the Caller. Only the Caller cancels.

    caller ─► in_flight ─► outputs                 submit, and keep the deadline
    worker ─► job ─► inputs                        accept a request, and get its data
              job ─► addressing ─► forwarding ─► outputs     run the handler, and send its results
    in_flight ─► replies ─► calls                  collect the replies, for the program to read

`branches` says how the Caller and the joins account for a request that takes several edges.
"""
