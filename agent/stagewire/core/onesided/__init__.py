"""The edges on which a rank's engine carries the bulk of each large payload.

    sender    copies the buffers into its own pool, and puts a descriptor of them through its agent
    receiver  gets the descriptor, reads the buffers into its own pool, and then consumes it

So keys, claims, TTL and drain are the agents' as on any edge, and the sender reuses a payload's
memory when its agent has freed the descriptor.

A read can outlast that: in a partition, say, or when a new process has the old one's addresses. So
each payload has a seal of random bytes, which the sender breaks before it reuses the memory, and
the receiver reads after everything else. An intact seal proves that all before it was the payload.

A read that fails can also write late, at the receiver. `reader` deals with that.
"""
