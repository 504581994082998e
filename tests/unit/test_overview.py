"""What `kubectl stagewire status` makes of two samples."""

import msgspec

from stagewire.protocol.figures import EdgeFigures, Figures
from stagewire_operator.plugin import drawing
from stagewire_operator.plugin.overview import Resource, Sample, overview
from tests.specs import edge, manifest, stage
from tests.unit.planning import settled

CHAIN = manifest([stage(name) for name in ("a", "b", "end")], [edge(), edge("b", "end")])
STATUS = settled(CHAIN).status()
PIPELINE = msgspec.convert(
    CHAIN | {"metadata": {"name": "p", "namespace": "n"}, "status": msgspec.to_builtins(STATUS)},
    Resource,
)


def samples(at, a=None, b=None):
    ends = {"b": EdgeFigures(100, **a or {})}, {"end": EdgeFigures(100, **b or {})}, {}
    pods = [stage.pods[0].name for stage in STATUS.stages]
    return {pod: Sample(at, Figures(end, {}, False)) for pod, end in zip(pods, ends, strict=True)}


def test_rates_come_from_the_difference_also_across_an_agents_restart():
    before = samples(0, {"delivered": 10, "delivered_bytes": 10**6}, {"delivered": 50})
    a = {"delivered": 30, "delivered_bytes": 5 * 10**6, "latency_sum": 1.0, "used": 25}
    view = overview(PIPELINE, before, samples(2, a, {"delivered": 4}))
    assert [edge.payloads_per_second for edge in view.edges] == [10, 2]
    assert "a 1/1 ───▶ b 10.0/s 2.0 MB/s 50 ms 0 0 25% 0" in " ".join(drawing.text(view).split())
    assert view.bottleneck is None


def test_the_bottleneck_is_the_stage_that_holds_up_the_others():
    a, b = {"backlog": 40, "waiting": 2}, {"backlog": 4, "waiting": 1}
    assert overview(PIPELINE, samples(0, a), samples(2, a)).bottleneck.stage == "b"
    view = overview(PIPELINE, samples(0, a, b), samples(2, a, b))
    assert view.bottleneck.stage == "end"
    assert drawing.mermaid(view).endswith("class s2 bottleneck")


def test_a_payload_in_passing_is_no_bottleneck_and_a_silent_agent_is_no_error():
    after = samples(2, {"backlog": 1}) | {STATUS.stages[1].pods[0].name: "no figures (timed out)"}
    view = overview(PIPELINE, samples(0), after)
    assert view.bottleneck is None
    assert "no figures (timed out)" in drawing.text(view)
