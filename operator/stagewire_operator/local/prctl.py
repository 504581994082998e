"""Linux's settings for this process."""

import ctypes

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Become the parent of every orphan among our descendants."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_when_parent_dies(signum: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signum)


def set_name(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode())
