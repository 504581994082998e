"""Keeping a status small enough to store, by listing only some of a large pipeline's pods."""

from collections import Counter

import msgspec
from msgspec.structs import replace

from stagewire.units import KiB
from stagewire_operator.api.status import PodStatus, StageStatus

_ROOM = 256 * KiB  # about 1,200 pods that are well
_ESCAPED = b"<>&"  # the API server writes six bytes for each


def within_limit(stages: list[StageStatus]) -> list[StageStatus]:
    """The stages take turns, so that each keeps some, and every state of each is seen first."""
    seen, turns = Counter[tuple[str, str]](), []
    for stage in stages:
        for pod in stage.pods:
            seen[stage.name, pod.state] += 1
            turn = seen[stage.name, pod.state]
            turns.append((turn > 1, pod.state == "Ready" and not pod.restarts, turn, pod))
    listed, room = set[PodStatus](), _ROOM
    for *_, pod in sorted(turns, key=lambda each: each[:3]):
        data = msgspec.json.encode(pod)
        if (room := room - len(data) - 5 * sum(map(data.count, _ESCAPED))) < 0:
            return [_with_only(stage, listed) for stage in stages]
        listed.add(pod)
    return stages


def _with_only(stage: StageStatus, listed: set[PodStatus]) -> StageStatus:
    others = Counter(pod.state for pod in stage.pods if pod not in listed)
    return replace(
        stage,
        pods=[pod for pod in stage.pods if pod in listed],
        unlisted_pods=", ".join(f"{count} {state}" for state, count in others.most_common(8)),
    )
