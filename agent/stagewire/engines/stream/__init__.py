"""The Stream engine: `sendall` from the sender's pool, `recv_into` the receiver's.

A fetch is cut into pieces, each with its own checksum, and any free connection carries the next.
The sender pushes the first pieces along with the claim, and the receiver asks for the rest.
`striping` decides how many connections, and how large a piece. The bytes move in blocking calls on
threads, which hold no GIL. `sendfile` is no faster, and is unsafe: the kernel may read the pages
after it has returned, by which time the pool may have reused them.

Those threads also make and check the checksum, a block at a time, while that is in the cache.
"""
