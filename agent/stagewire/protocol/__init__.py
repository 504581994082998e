"""What programs, agents and the operator say to each other. No I/O.

Messages are msgpack maps tagged with their class name, and unknown fields are ignored.

A pipeline's agents and clients all speak one `VERSION` of the data protocol, so raise it with any
change to their messages or to the pool's layout. The operator also talks to agents of earlier
releases, so `control` and `figures` may only gain fields that have defaults.
"""

import msgspec

VERSION = 2
MAX_KEY_BYTES = 1024
MAX_AWAITED = 1 << 18  # keys that a pod waits or polls for at once, on one edge
MAX_CALLS = 1 << 18  # in progress on one connection
MAX_CLIENTS = 1 << 14  # connections to an agent from its pod


class Message(msgspec.Struct, tag=True, tag_field="_", omit_defaults=True, gc=False):
    """The base of everything that is sent."""
