"""The timeline of one key, from what each agent knows of it."""

from dataclasses import dataclass, field

from stagewire.protocol.figures import Sighting, Sightings
from stagewire_operator.api.quantities import timestamp
from stagewire_operator.plugin.drawing import byte_count

UNKNOWN = (
    "No agent holds {key!r}, waits for it or remembers it. Either it was never sent, or its"
    " sender has since restarted, gone, or delivered thousands more."
)

_PHRASES = {
    "blocked": "{pod} waits for room to send it ({size})",
    "put": "{pod} holds it ({size}), and no receiver has asked for it",
    "offered": "{pod} holds it on offer ({size}), and no receiver has taken it",
    "claimed": "{pod} holds it ({size}) for {peer}, whose program does not have it yet",
    "delivered": "{pod} delivered it ({size}) to {peer}",
    "expired": "it expired at {pod} ({size})",
    "discarded": "{pod} discarded it ({size})",
    "replaced": "{pod} replaced it ({size}) with another under the same key",
    "corrupted": "{pod} dropped it ({size}) for its wrong checksums",
    "abandoned": "{pod} dropped it ({size}), as the program that held it had ended",
    "removed": "{pod} dropped it ({size}), as the edge was removed",
    "awaited": "{pod} waits for it",
    "polled": "{pod} polls for it",
    "arriving": "{pod} is fetching it ({size}) from {peer}",
}


@dataclass
class AgentTrace:
    """What one agent knows of the key, or why it could not be asked."""

    pod: str
    uid: str
    stage: str
    sightings: Sightings = field(default_factory=lambda: Sightings([], []))
    failure: str = ""


def timeline(traces: list[AgentTrace], now: float) -> list[str]:
    """One line for each sighting, the earliest first."""
    names = {answer.uid: answer.pod for answer in traces}

    def line(answer: AgentTrace, edge: str, seen: Sighting) -> tuple[float, str]:
        peer = names.get(seen.peer, "a pod that is gone")
        what = _PHRASES[seen.state].format(pod=answer.pod, peer=peer, size=byte_count(seen.size))
        ago = f"{max(0.0, now - seen.since):.1f}s ago"
        return seen.since, f"{timestamp(seen.since)}  {ago:>11}  {edge}: {what}"

    lines = []
    for each in traces:
        lines += [line(each, f"{each.stage} -> {s.stage}", s) for s in each.sightings.outbound]
        lines += [line(each, f"{s.stage} -> {each.stage}", s) for s in each.sightings.inbound]
    return [text for _, text in sorted(lines)]
