"""A pod asks for its devices once, and its engines are checked where the devices are."""

import pytest

from dev import ROOT
from stagewire_operator.api.manifest import read_objects
from tests.specs import edge, manifest, stage, vllm
from tests.unit.planning import pod_of, settled
from tests.unit.test_pods import BACKOFF, container, ended, probe_failure, seen

CHECK = "stagewire.doctor.readiness"
OWN = {"cpu": "1", "memory": "1Gi", "hugepages-2Mi": "4Mi"}
RDMA = {"protocol": "rdma", "rdmaResource": "rdma/hca"}
MOONCAKE = {"edges": [edge(engine="Mooncake")], "networkPolicy": True}


def template(limits=None, **fields):
    resources = {"limits": OWN | (limits or {}), "requests": OWN | (limits or {})}
    return {"template": {"spec": {"containers": [{"name": "m", "resources": resources, **fields}]}}}


def built(document, name="a", limit_ranges=()):
    site = settled(document)
    return pod_of(site, site.live(name)[0].plan, limit_ranges=limit_ranges)["spec"]


def devices_asked(spec):
    """By container, for those that name any."""
    found = {
        each["name"]: {
            name: str(amount)
            for kind in ("requests", "limits")
            for name, amount in each.get("resources", {}).get(kind, {}).items()
            if "/" in name
        }
        for each in (*spec["initContainers"], *spec["containers"])
    }
    return {name: amounts for name, amounts in found.items() if amounts}


def steps_of(spec):
    return {each["name"]: each for each in spec["initContainers"]}


@pytest.mark.parametrize("kind", ["plain", "vllm", "vllmOmni"])
@pytest.mark.parametrize(
    ("fields", "transport", "resource"),
    [
        (template() | {"accelerator": {"type": "NVIDIA"}}, {}, "nvidia.com/gpu"),
        (template() | {"accelerator": {"type": "Ascend"}}, {}, "huawei.com/Ascend910"),
        (template({"nvidia.com/gpu": 1}), {}, "nvidia.com/gpu"),
        (template({"huawei.com/ascend-1980": "1"}), {}, "huawei.com/ascend-1980"),
        (template({"rdma/ib": 1}), {"protocol": "rdma"}, "rdma/ib"),
        (template(), RDMA, "rdma/hca"),
    ],
)
def test_only_the_stages_container_asks_for_devices(kind, fields, transport, resource):
    spec = {"networkPolicy": True, "transport": transport}
    if kind == "vllm":
        edges = [edge("prefill", "decode", engine="Mooncake")]
        pod = built(vllm(fields, edges=edges, **spec), "prefill")
    else:
        spec |= {"vllmOmni": {"model": "m"}} if kind == "vllmOmni" else {}
        pod = built(manifest([stage("a", **fields), stage("b")], **MOONCAKE | spec))
    assert devices_asked(pod) == {"m": {resource: "1"}}
    assert str(pod["containers"][0]).count(CHECK) == 1
    assert CHECK not in str(pod["initContainers"])
    if kind != "plain":
        assert steps_of(pod)["stagewire-config"]["resources"] == {"limits": OWN, "requests": OWN}


def test_the_ascend_example_asks_once():
    (document,) = read_objects((ROOT / "examples/omni/ascend.yaml").read_bytes())
    assert devices_asked(built(document, "thinker")) == {"vllm": {"huawei.com/Ascend910": "2"}}


def test_a_limit_ranges_default_device_goes_only_to_the_stages_container():
    cards = {kind: {"nvidia.com/gpu": "1"} for kind in ("default", "defaultRequest")}
    ranges = [{"spec": {"limits": [{"type": "Container", **cards}]}}]
    pod = built(manifest(vllmOmni={"model": "m"}, **MOONCAKE), limit_ranges=ranges)
    assert devices_asked(pod) == {name: {"nvidia.com/gpu": "0"} for name in steps_of(pod)}
    assert CHECK in str(pod["containers"][0]["command"])


def with_engine(fields):
    return built(manifest([stage("a", **fields), stage("b")], **MOONCAKE))


@pytest.mark.parametrize("limits", [{}, {"nvidia.com/gpu": 0}])
def test_with_no_device_the_check_is_an_init_container(limits):
    pod = with_engine(template(limits, command=["app"]))
    assert steps_of(pod)["stagewire-engine"]["command"] == ["python3", "-m", CHECK]
    assert pod["containers"][0]["command"] == ["app"]


def test_an_init_container_shares_the_pods_resource_claims():
    pod = with_engine(template(resources={"claims": [{"name": "gpu"}]}))
    assert steps_of(pod)["stagewire-engine"]["resources"] == {"claims": [{"name": "gpu"}]}


@pytest.mark.parametrize(
    ("command", "before", "after"),
    [
        (["app", "x"], ["python3"], ["app", "x"]),
        (["/venv/bin/python", "a.py"], ["/venv/bin/python"], ["/venv/bin/python", "a.py"]),
        (["/entry.sh", "vllm", "serve"], ["/entry.sh", "python3"], ["vllm", "serve"]),
    ],
)
def test_with_devices_the_check_precedes_the_command_and_follows_its_wrapper(
    command, before, after
):
    (main,) = with_engine(template({"rdma/ib": 1}, command=command, args=["y"]))["containers"]
    at = next(at for at, word in enumerate(main["command"]) if CHECK in word)
    assert main["command"][:at] == [*before, "-I", "-S", "-c"]
    assert (main["command"][at + 1 :], main["args"]) == (after, ["y"])


def test_with_the_images_entrypoint_the_check_is_a_startup_probe_unless_there_is_one():
    (main,) = with_engine(template({"rdma/ib": 1}))["containers"]
    assert main["startupProbe"]["exec"]["command"] == ["python3", "-m", CHECK]
    assert "command" not in main
    own = {"tcpSocket": {"port": 80}}
    (main,) = with_engine(template({"rdma/ib": 1}, startupProbe=own))["containers"]
    assert main["startupProbe"] == own


def test_a_check_that_fails_in_the_stages_container_is_reported_as_the_engines():
    fault = "engine Mooncake does not work: no card"
    output = f"{'W0102 its own warning ' * 30}\n{fault}\n"
    probe = probe_failure("Startup") | {"message": f"Startup probe failed: {output}"}
    for last, warnings in (ended(1, message=output), []), (ended(137), [probe]):
        problem = seen(container(state=BACKOFF, lastState=last), warnings=warnings).problem
        assert (problem.reason, problem.message) == ("EngineUnavailable", fault)


def test_rdma_cards_and_ipc_lock_go_to_mooncakes_stages_and_add_to_what_the_template_has():
    context = {"capabilities": {"add": ["NET_RAW"], "drop": ["ALL"]}}
    stages = [stage("a", **template({"rdma/hca": 4}, securityContext=context)), *map(stage, "bc")]
    edges = [edge(engine="Mooncake"), edge("b", "c")]
    document = manifest(stages, edges, transport=RDMA, networkPolicy=True)
    pods = [built(document, name) for name in "abc"]
    assert list(map(devices_asked, pods)) == [
        {"m": {"rdma/hca": "4"}},
        {"main": {"rdma/hca": "1"}},
        {},
    ]
    assert [pod["containers"][0].get("securityContext") for pod in pods] == [
        {"capabilities": {"add": ["NET_RAW", "IPC_LOCK"], "drop": ["ALL"]}},
        {"capabilities": {"add": ["IPC_LOCK"]}},
        None,
    ]
    assert "IPC_LOCK" not in str(pods[1]["initContainers"])


def test_the_protocol_alone_adds_no_capability():
    """A namespace at `baseline` would refuse it."""
    assert "IPC_LOCK" not in str(built(manifest(transport={"protocol": "rdma"}, **MOONCAKE)))


def test_naming_the_rdma_resource_replaces_the_pods_that_get_it():
    site = settled(manifest(transport={"protocol": "rdma"}, **MOONCAKE))
    site.apply(manifest(transport=RDMA, **MOONCAKE))
    assert [step[1] for step in site.step()] == ["a", "b"]


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"transport": {"protocol": "rdma"}}, "ProtocolUnused"),
        ({"transport": {"protocol": "tcp"}}, "Healthy"),
        ({"transport": {"protocol": "rdma"}, **MOONCAKE}, "Healthy"),
    ],
)
def test_a_pipeline_that_asks_for_rdma_and_has_only_stream_is_degraded(spec, reason):
    conditions = settled(manifest(**spec)).status().conditions
    assert [each.reason for each in conditions] == ["Connected", "Settled", reason]
