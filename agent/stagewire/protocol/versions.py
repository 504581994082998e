"""What a program is told when its client and its agent speak different protocols."""

import re

# Every release begins the refusal with these words. What it advises may be out of date.
_VERSIONS = re.compile(r"the client speaks protocol (\d+) and the agent (\d+)")


def mismatch(client: int, agent: int) -> str:
    return (
        f"the client speaks protocol {client} and the agent {agent}; in one edit, set"
        " spec.agent.image and the stages' images to the same release of Stagewire"
        " (on a bare host, upgrade every program together)"
    )


def with_current_advice(refusal: str) -> str:
    """An agent's refusal of a client, in this release's words if it is about their versions."""
    found = _VERSIONS.match(refusal)
    return mismatch(int(found[1]), int(found[2])) if found else refusal
