"""Why a put will not come. An error's message ends with one, so a caller can tell them apart."""

EVICTED = "its sender evicted it to make room; compute it again"
EXPIRED = "its sender dropped it, unread, at the end of its ttl; compute it again"
ALREADY_READ = "it has been read already"
WIRE_GONE = "the program that was to put it has ended"
POD_GONE = "the pod that was sending it is gone"
POD_UNREACHABLE = "the pod that was sending it cannot be reached"
LATE_WORK = "its join has reached a quorum, and gone on without it"
