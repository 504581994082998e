"""Our containers in a user's pod: whatever admits the template admits them."""

import itertools

import pytest

from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.quantities import parse_quantity
from stagewire_operator.api.spec import Agent, Resources
from stagewire_operator.cluster import added
from stagewire_operator.cluster.fitting import effective, qos_of
from stagewire_operator.cluster.observe import observe
from stagewire_operator.cluster.settings import AgentImage, OperatorSettings
from stagewire_operator.plan.sizing import memory_request
from tests.specs import edge, manifest, stage, vllm
from tests.unit.planning import SETTINGS, Site, pod_of, settled

BOTH = {"cpu": "500m", "memory": "1Gi"}
RESOURCES = {
    "none": {},
    "a card": {"limits": {"nvidia.com/gpu": 1}},
    "requests": {"requests": BOTH},
    "limits": {"limits": BOTH},
    "equal": {"requests": {"cpu": 0.5, "memory": 1 << 30}, "limits": BOTH},
    "apart": {"requests": {"cpu": "250m", "memory": "512Mi"}, "limits": BOTH},
    "storage": {"limits": BOTH | {"ephemeral-storage": "1Gi"}},
}


def fitted(container=None, pod=None, settings=SETTINGS, ranges=(), admit=lambda spec: spec, **spec):
    """With a gang, so that it has a step of ours too."""
    template = {"spec": {"containers": [{"name": "main", **(container or {})}], **(pod or {})}}
    stages = [stage("a", template=template), stage("b")]
    site = Site(manifest(stages, scheduling={"gang": "Pipeline"}, **spec))
    site.step()
    plan, ranges = site.pods[0].plan, [{"spec": {"limits": list(ranges)}}]
    return pod_of(site, plan, settings, ranges, admit)["spec"], plan


def ours(spec):
    return [each for each in spec["initContainers"] if each["name"].startswith("stagewire-")]


def amounts(container, name):
    found = container["resources"]
    return [parse_quantity(found.get(kind, {}).get(name)) for kind in ("requests", "limits")]


@pytest.mark.parametrize("resources", RESOURCES.values(), ids=list(RESOURCES))
def test_the_pod_keeps_its_class_and_states_all_that_a_quota_could_ask_for(resources):
    spec, plan = fitted({"resources": resources})
    assert qos_of(spec) == qos_of({"containers": [{"resources": resources}]})
    for container, kind in itertools.product(ours(spec), resources):
        stated = resources[kind].keys() - {"nvidia.com/gpu"}
        assert stated <= container["resources"].get(kind, {}).keys()
    if qos_of(spec) != "BestEffort":
        assert amounts(ours(spec)[-1], "memory")[0] >= memory_request(plan.agent.edges)
        assert effective(spec, "cpu", "requests") - amounts(ours(spec)[-1], "cpu")[0] <= 0.5


def test_a_guaranteed_agent_gets_cpu_for_its_edges_and_is_pinned_to_no_core():
    def cores(size):
        spec, _ = fitted({"resources": RESOURCES["limits"]}, edges=[edge(payloadSize=size)])
        return amounts(ours(spec)[-1], "cpu")[1]

    small, usual, vast = map(cores, ["4Ki", "64Mi", "100Gi"])
    assert 0.5 < small < 1 < usual < vast < 4
    assert all(each % 1 for each in (small, usual, vast))


@pytest.mark.parametrize("name", ["limits", "apart"])
def test_it_keeps_to_the_limit_ranges(name):
    container = {
        "type": "Container",
        "min": {"cpu": "200m"},
        "max": {"cpu": "900m", "memory": "1Gi"},
        "maxLimitRequestRatio": {"cpu": "2", "memory": "1100m"},
    }
    pod = {"type": "Pod", "max": {"cpu": "1200m", "memory": "1424Mi"}}
    spec, _ = fitted({"resources": RESOURCES[name]}, ranges=[container, pod])
    (cpu, most_cpu), (memory, most_memory) = (amounts(ours(spec)[-1], each) for each in BOTH)
    assert (most_cpu, most_memory) == (parse_quantity("700m"), 400 << 20)
    assert (most_cpu <= 2 * cpu, most_memory <= 1.1 * int(memory)) == (True, True)


def test_it_follows_what_the_namespace_adds_to_the_template():
    """Without that, a default limit of 64Mi would be the agent's too."""

    def admit(spec):
        main = spec["containers"][0] | {
            "resources": {"limits": {"cpu": "1", "memory": "64Mi"}},
            "securityContext": {"runAsUser": 1000700000},
        }
        proxy = {
            "name": "proxy",
            "resources": main["resources"],
            "securityContext": {"runAsUser": 7},
        }
        return spec | {"containers": [proxy, main], "imagePullSecrets": [{"name": "account"}]}

    spec, plan = fitted(admit=admit, settings=OperatorSettings(AgentImage("a", "Never", ("ours",))))
    request, limit = amounts(agent := ours(spec)[-1], "memory")
    assert request == limit > memory_request(plan.agent.edges)
    assert agent["securityContext"]["runAsUser"] == 1000700000
    assert spec["imagePullSecrets"] == [{"name": "account"}, {"name": "ours"}]
    assert "automountServiceAccountToken" not in spec  # which the proxy may need


@pytest.mark.parametrize("whole", [{"limits": BOTH}, {"requests": BOTH}])
def test_resources_that_are_stated_for_the_whole_pod_are_not_exceeded(whole):
    spec, _ = fitted({"resources": {"requests": BOTH}}, {"resources": whole})
    assert (spec["resources"], qos_of(spec)) == (
        whole,
        qos_of({"resources": whole, "containers": []}),
    )
    assert all(amounts(each, name) == [0, 0] for each in ours(spec) for name in BOTH)


@pytest.mark.parametrize(
    ("pod", "own", "user", "is_not_root"),
    [
        ({}, {}, None, True),
        ({"runAsUser": 1000700000}, {}, None, True),
        ({"runAsUser": 5}, {"runAsUser": 1000700000, "runAsGroup": 9}, 1000700000, True),
        ({}, {"runAsUser": 0, "privileged": True}, None, True),
        ({"runAsUser": 0}, {}, None, False),
    ],
)
def test_it_runs_as_the_stage_does_with_no_user_of_its_own_and_no_privilege(
    pod, own, user, is_not_root
):
    spec, _ = fitted({"securityContext": own}, {"securityContext": pod})
    for context in (each["securityContext"] for each in ours(spec)):
        assert (context.get("runAsUser"), context["runAsNonRoot"]) == (user, is_not_root)
        assert (context.get("runAsGroup"), context.get("privileged")) == (
            own.get("runAsGroup"),
            None,
        )


def test_the_pipelines_settings_come_before_the_charts_and_those_before_ours():
    chart = Agent(
        resources=Resources(requests={"cpu": "3"}, limits={"memory": "2Gi"}),
        security_context={"runAsUser": 1, "runAsGroup": 1},
    )
    own = {"resources": {"limits": {"cpu": "250m"}}, "securityContext": {"runAsUser": 2}}
    settings = OperatorSettings(SETTINGS.image, chart)
    spec, _ = fitted({"resources": RESOURCES["limits"]}, settings=settings, agent=own)
    agent, wanted = ours(spec)[-1], {"cpu": "250m", "memory": "2048Mi"}
    assert agent["resources"] == {"requests": wanted, "limits": wanted}
    assert [agent["securityContext"][each] for each in ("runAsUser", "runAsGroup")] == [2, 1]


def test_a_router_that_nobody_wrote_is_fitted_as_prefill_is():
    main = {"name": "m", "resources": {"limits": BOTH}, "securityContext": {"runAsUser": 77}}
    site = settled(vllm({"template": {"spec": {"containers": [main]}}}))
    spec = pod_of(site, site.live("router")[0].plan)["spec"]
    for container in *spec["initContainers"], *spec["containers"]:
        assert container["securityContext"]["runAsUser"] == 77
        assert container["resources"]["limits"].keys() == BOTH.keys()


@pytest.mark.parametrize("prefix", [None, "", "OTHER_"])
def test_no_variable_of_ours_hides_one_that_may_come_from_a_config_map(prefix):
    sources = [] if prefix is None else [{"prefix": prefix, "configMapRef": {"name": "c"}}]
    template = {"spec": {"containers": [{"name": "m", "envFrom": sources}]}}
    site = settled(vllm({"template": template, "accelerator": {"type": "Ascend"}}))
    (main,) = pod_of(site, site.live("prefill")[0].plan)["spec"]["containers"]
    names = {each["name"] for each in main["env"] if not each["name"].startswith("STAGEWIRE_")}
    assert names == {"PYTHONPATH", *(() if prefix == "" else ("HCCL_IF_IP", "VLLM_HOST_IP"))}


def observed(change, status, now=100):
    site = settled(manifest())
    pod = pod_of(site, site.pods[0].plan)
    pod["metadata"] |= {"uid": "u", "creationTimestamp": "1970-01-01T00:00:01Z"}
    pod["spec"] |= {"restartPolicy": "Always", **change(pod["spec"])}
    return observe(pod | {"status": status}, now)


def test_a_proxy_that_is_injected_in_front_is_not_taken_for_the_program():
    counts = [{"name": "proxy", "restartCount": 5}, {"name": "main", "restartCount": 1}]
    status = {"containerStatuses": counts}
    pod = observed(lambda spec: {"containers": [{"name": "proxy"}, *spec["containers"]]}, status)
    assert pod.starts == 1


def condition(kind, status, **fields):
    return {"type": kind, "status": status, "lastTransitionTime": "1970-01-01T00:00:02Z", **fields}


@pytest.mark.parametrize(
    ("spec", "conditions", "reason", "words"),
    [
        (
            {"schedulingGates": [{"name": "example.com/wait"}]},
            [condition("PodScheduled", "False", reason="SchedulingGated", message="it is blocked")],
            "SchedulingGated",
            "example.com/wait to be removed: it is blocked",
        ),
        ({"schedulerName": "volcano"}, [], "NotScheduled", "volcano has not placed it"),
        (
            {},
            [condition("PodScheduled", "False", reason="SchedulerError", message="no volume")],
            "NotScheduled",
            "no volume",
        ),
        (
            {"nodeName": "n", "readinessGates": [{"conditionType": "lb"}]},
            [condition("ContainersReady", "True"), condition("lb", "False", message="unhealthy")],
            "ReadinessGated",
            "gate lb: unhealthy",
        ),
    ],
)
def test_whatever_holds_a_pod_back_is_named(spec, conditions, reason, words):
    problem = observed(lambda _: spec, {"conditions": conditions}).problem
    assert (problem.reason, words in problem.message) == (reason, True), problem


def test_only_what_we_added_is_changed_or_removed():
    def patched(metadata, wanted):
        patch = added.changes(metadata, wanted)
        merged = {
            field: metadata.get(field, {}) | patch.get(field, {}) for field in patch | metadata
        }
        return {f: {k: v for k, v in each.items() if v is not None} for f, each in merged.items()}

    own = {"labels": {"same": "1", "theirs": "own"}, "annotations": {}}
    first = {"labels": {"same": "1", "theirs": "x", "a": "1", "b": "1"}, "annotations": {"c": "1"}}
    metadata = added.with_added({"metadata": own}, first)["metadata"]
    assert (metadata["labels"], added.changes(metadata, first)) == (
        first["labels"] | own["labels"],
        {},
    )
    metadata = patched(metadata, {"labels": {"a": "2"}})
    assert metadata["labels"] == own["labels"] | {"a": "2"}
    assert patched(metadata, {}) == own


def test_a_limit_ranges_default_gives_our_containers_no_card():
    cards = {kind: {"nvidia.com/gpu": "4"} for kind in ("max", "default", "defaultRequest")}
    spec, _ = fitted({"resources": RESOURCES["a card"]}, ranges=[{"type": "Container", **cards}])
    none = {"requests": {"nvidia.com/gpu": "0"}, "limits": {"nvidia.com/gpu": "0"}}
    assert [each["resources"] for each in ours(spec)] == [none] * 2


def test_zeros_that_satisfy_a_quota_are_stated_too():
    spec, _ = fitted({"resources": {"requests": dict.fromkeys(BOTH, 0)}})
    assert ours(spec)[-1]["resources"] == {"requests": dict.fromkeys(BOTH, "0")}


def test_a_small_request_lowers_no_limit_and_a_limit_below_the_pool_is_refused():
    small, guaranteed = {"cpu": "20m", "memory": "128Mi"}, {"resources": RESOURCES["limits"]}
    spec, _ = fitted(guaranteed, agent={"resources": {"requests": small}})
    assert ours(spec)[-1]["resources"] == ours(fitted(guaranteed)[0])[-1]["resources"]
    with pytest.raises(InvalidSpec, match="memory is 128Mi, and with its pool the agent needs 3"):
        fitted(agent={"resources": {"limits": small}})


def test_the_router_keeps_to_the_limit_ranges():
    limits = {"type": "Container", "min": {"cpu": "250m"}, "default": BOTH, "defaultRequest": BOTH}
    limits["maxLimitRequestRatio"] = {"cpu": "4", "memory": "2"}
    site = settled(vllm())
    pod = pod_of(site, site.live("router")[0].plan, limit_ranges=[{"spec": {"limits": [limits]}}])
    (cpu, most_cpu), (memory, most_memory) = (amounts(*pod["spec"]["containers"], n) for n in BOTH)
    assert (0.25 <= cpu <= most_cpu <= 4 * cpu, 0 < most_memory <= 2 * memory) == (True, True)
