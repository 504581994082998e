"""The executor for one machine: a pod is an agent and a program, both as local processes."""

HOST = "127.0.0.1"


class RunFailed(Exception):
    """Something that the run needs could not be started."""
