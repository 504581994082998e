"""From each earlier release's own chart and image to today's, under traffic."""

import collections
import json

import pytest

from dev import images, releases
from tests.cluster.helpers import edge, eventually, name_of, stage
from tests.cluster.traffic import Traffic, row
from tests.specs import manifest

TODAY = images.STAGEWIRE.tag
UNSET, OFF = {"tls": False}, {"checksum": False}
# How each pipeline is written, and whether its checksums are on once it has today's agents.
WRITTEN = {
    "applied-unset": (["apply"], UNSET, True),
    "applied-off": (["apply"], OFF, False),
    "server-unset": (["apply", "--server-side"], UNSET, True),
    "server-off": (["apply", "--server-side"], OFF, False),
    "created-unset": (["create"], UNSET, True),
}


@pytest.fixture(params=releases.COMMITS.values())
def released(request, cluster, system, reinstall):
    """That release is installed. Returns its image."""
    image = images.released(request.param)
    images.build(image)
    cluster.load(image)
    chart = releases.source_of(request.param) / "charts/stagewire"
    system.install_chart(f"image.repository={image.tag.partition(':')[0]}", chart=chart)
    system("rollout", "status", "deployment/stagewire", "--timeout=120s")
    return image.tag


def agents(kubectl):
    return {pod["spec"]["initContainers"][0]["image"] for pod in kubectl.pods()}


def stall(kubectl):
    progressing = kubectl.conditions().get("Progressing", {})
    return progressing["message"] if progressing.get("reason") == "Stalled" else ""


def store_pipelines_with_no_pods(kubectl):
    stages = [stage(name, replicas=0) for name in "ab"]
    for name, (command, transport, _) in WRITTEN.items():
        document = manifest(stages, [edge(engine="Mooncake")], name=name, transport=transport)
        kubectl(*command, "--filename=-", stdin=json.dumps(document))
    for name in WRITTEN:
        kubectl.wait_settled(name)


def checked(kubectl, name):
    """By its first revision, once it has one."""
    selector = f"--selector=stagewire.dev/pipeline={name}"
    (stored,) = eventually(lambda: kubectl.get("controllerrevisions", selector)["items"])
    return stored["data"]["pipeline"]["spec"]["transport"].get("checksum", True)


@pytest.mark.timeout(1200)
def test_an_upgrade_changes_nothing_until_one_edit_moves_the_pipeline_on(
    released, kubectl, reinstall
):
    kubectl.apply(row("aa", released, transport=UNSET))
    store_pipelines_with_no_pods(kubectl)
    kubectl.wait_settled()
    traffic, pods = Traffic(kubectl, "a+a"), kubectl.uids()

    reinstall()
    eventually(lambda: kubectl.get("spl", "p")["status"].get("agentImage") == released)
    assert {name: checked(kubectl, name) for name in WRITTEN} == {
        name: on for name, (*_, on) in WRITTEN.items()
    }
    for name in (*WRITTEN, "p"):
        kubectl.wait_settled(name)
    assert kubectl.uids() == pods

    kubectl("delete", "pod", name_of(kubectl.pods("w2")[0]))
    kubectl.wait_settled()
    traffic.goes_on_with("a+a")
    assert (len(kubectl.uids() - pods), agents(kubectl)) == (1, {released})

    pods = kubectl.uids()
    for half, versions in (
        (row("aa", TODAY, transport=UNSET), "protocol 2 and the agent 1"),
        (
            row("aa", released, transport=UNSET, agent={"image": TODAY}),
            "protocol 1 and the agent 2",
        ),
    ):
        kubectl.apply(half)
        eventually(lambda v=versions: f"{v}; in one edit, set spec.agent.image" in stall(kubectl))
        traffic.goes_on_with("a+a")
        assert pods < kubectl.uids()

    kubectl.apply(row("bb", TODAY, transport=UNSET, agent={"image": TODAY}))
    kubectl.wait_settled(seconds=400)
    traffic.goes_on_with("b+b")
    print(answers := collections.Counter(traffic.answers()))
    assert (set(answers), agents(kubectl)) == ({"a+a", "b+b"}, {TODAY})
    plan = kubectl.pods("w1")[0]["metadata"]["annotations"]["stagewire.dev/plan"]
    assert "checksum" not in plan  # so the agent's default holds, though the spec has `false`
    assert kubectl.get("spl", "p")["spec"]["transport"]["checksum"] is False
