"""What the planner and the pod builder make of vllmOmni, engines and accelerators."""

import subprocess

import pytest

from stagewire.protocol.vllm import flag_value
from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.template import Container
from stagewire_operator.integrations import integration_of
from stagewire_operator.local.pod import LocalPod
from stagewire_operator.local.programs import Programs
from stagewire_operator.plan.isolation import ingress_ports
from stagewire_operator.plan.world import Scale
from tests.specs import NEW, ON_HOST, edge, manifest, stage
from tests.unit.planning import Site, pod_of, settled

OWNER = {"metadata": {"name": "p-a", "namespace": "n", "uid": "uid-a"}}


def omni(head=None, worker=None, edges=(), **spec):
    stages = [stage("a", **head or {}), stage("b", replicas=2, **worker or {})]
    return manifest(stages, list(edges), **{"vllmOmni": {"model": "m"}} | spec)


def built(site, name):
    return pod_of(site, site.live(name)[0].plan)["spec"]


def heads_of_workers(site):
    return {pod.plan.registration.head_run for pod in site.live("b")}


def test_workers_start_as_soon_as_the_head_exists_and_not_when_it_is_ready():
    site = Site(omni())
    assert [site.step(), site.step(), site.step()] == [["+a0"], ["+b0", "+b1"], []]
    (head,) = site.live("a")
    assert [each[1] for each in head.plan.registration.layout["stages"]] == [1, 1]  # not 2
    assert site.status().edges[0].budget == "2Gi"


@pytest.mark.parametrize("fate", ["deleted", "restarted", "edited"])
def test_workers_are_replaced_with_their_head(fate):
    site = settled(omni())
    (head,) = site.live("a")
    if fate == "edited":
        site.apply(omni({"template": NEW}))
    else:
        site.change(head, **{"terminating": True} if fate == "deleted" else {"starts": 1})
    site.step()
    assert len(site.live("a")) == 1 + (fate == "edited")  # the old one serves until then
    site.settle()
    assert heads_of_workers(site) == {site.live("a")[0].run} != {head.run}
    assert len(site.live("b")) == 2


def test_scaling_or_editing_a_worker_leaves_the_head():
    site = settled(omni())
    (head,) = site.live("a")
    site.apply(omni(worker={"template": NEW}))
    site.scales |= {"a": Scale("uid-a", 3), "b": Scale("uid-b", 4)}
    site.settle()
    assert (site.live("a"), len(site.live("b")), heads_of_workers(site)) == ([head], 4, {head.run})
    assert site.status().stages[0].reason == "OneHead"


def test_under_lockstep_each_set_has_its_own_head():
    site = settled(omni(rollout={"strategy": "Lockstep"}))
    (old,) = site.live("a")
    site.apply(omni({"template": NEW}, rollout={"strategy": "Lockstep"}))
    assert [site.step(), site.step()] == [["+a0"], ["+b0", "+b1"]]
    assert heads_of_workers(site) == {head.run for head in site.live("a")}
    site.settle()
    assert (len(site.pods), old.run in heads_of_workers(site)) == (3, False)


def test_on_the_host_the_heads_ports_are_assigned_and_its_workers_are_told():
    site = settled(omni({"template": ON_HOST}))
    plan, head, worker = site.live("a")[0].plan, built(site, "a"), built(site, "b")
    http, master = plan.ports["http"], plan.registration.master_port
    assert {http, master} <= set(plan.agent.stage_ports) & set(range(20000, 30000))
    main = head["containers"][0]
    assert {port["hostPort"] for port in main["ports"]} == {http, master}
    assert f"--port {http} " in " ".join(main["args"])
    assert main["readinessProbe"]["httpGet"]["port"] == http
    address = f"{head['hostname']}.{head['subdomain']}.n.svc"
    assert f"address {address} --omni-master-port {master}" in " ".join(
        worker["containers"][0]["args"]
    )


def test_in_a_local_run_the_heads_api_listens_on_loopback(tmp_path, monkeypatch):
    site = settled(omni())
    monkeypatch.setattr(subprocess, "run", lambda argv, **_: subprocess.CompletedProcess(argv, 0))
    head = LocalPod(site.live("a")[0].plan, "a", tmp_path / "secret", lambda: None)
    spec = site.pipeline.spec
    programs = Programs(integration_of(spec), "127.0.0.1")
    container = programs.prepare(spec.stages[0], Container(name="main"), head)
    assert "--host 127.0.0.1" in " ".join(container.args)


def shared(**container):
    """One template for the head and its workers, as with a YAML anchor."""
    fields = {"template": {"spec": {"containers": [{"name": "main", **container}]}}}
    return omni(fields, fields, vllmOmni={"model": "org/m"})


SH = ["/bin/sh", "-c"]


def script(text):
    return {"exec": {"command": [*SH, text]}}


@pytest.mark.parametrize(
    "container",
    [
        {"args": ["--own"]},
        {"args": ["vllm", "serve", "org/m", "--omni", "--own"]},
        {"command": ["vllm-omni", "serve", "org/m", "--omni", "--own"]},
        {"command": SH, "args": ["true && exec vllm serve org/m --omni --own | cat"]},
        {"command": SH, "args": ["vllm-omni serve --own"]},
        {"command": ["start.sh"], "args": ["org/m", "--own"]},
        {"command": ["opaque.sh"]},
        {"command": [*SH, 'exec vllm serve "$@"', "--"], "args": ["--own"]},
        {"command": [*SH, 'exec vllm serve org/m "$@"', "--"], "args": ["--own"]},
        {"command": [*SH, 'exec vllm serve "${MODEL:-org/m}" "$@"', "--"], "args": ["--own"]},
        {"command": ["start.sh", "org/m"], "args": ["--own"]},
        {"command": [*SH, 'exec vllm serve --own --skip-tokenizer-init "$@"', "--"]},
        {"command": [*SH, 'exec vllm serve --own --served-model-name x "$@"', "--"]},
        {"args": ["--own", "$(STAGEWIRE_STAGE)"]},
        {"args": ["--own", "--port", "8091"]},
        {"command": SH, "args": ["vllm serve org/m --own --port 8091"]},
    ],
)
def test_the_flags_reach_the_server_however_its_command_is_written(serve_arguments, container):
    head, worker = (serve_arguments(shared(**container), name) for name in "ab")
    for words, number in (head, "0"), (worker, "1"):
        assert (words[0], words.count("org/m"), words.count("--stage-id")) == ("org/m", 1, 1)
        assert {"--omni", "--own"} <= {*words}
        assert (flag_value(words, "--stage-id"), "--headless" in words) == (number, number == "1")
    assert flag_value(head, "--port") == ("8091" if "8091" in str(container) else "8000")


@pytest.mark.parametrize(
    "container",
    [
        {"args": ["--api-key", "$(KEY)"]},
        {"command": ["bash", "-c", 'source env.sh && exec vllm serve "$@"', "--"]},
        {"command": ["start.sh"]},
    ],
)
def test_where_arguments_can_be_passed_on_a_client_of_any_release_gets_them(container):
    args = built(settled(shared(**container)), "b")["containers"][0]["args"]
    assert (args[:2], "--headless" in args) == (["org/m", "--omni"], True)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (["--usp", "4"], 1),
        (["--usp", "4", "--ring", "1"], 1),
        (["--allgather-degree=4"], 1),
        (["-pp=2", "-tp=2"], 2),
        (["--usp", "4", "--ulysses-degree", "1"], 4),
    ],
)
def test_gpus_that_flags_use_otherwise_are_not_all_ranks(flags, ranks):
    site = settled(shared(args=flags, resources={"limits": {"nvidia.com/gpu": 4}}))
    assert site.live("b")[0].plan.registration.layout["stages"][1] == [1, 1, ranks, 4]


@pytest.mark.parametrize(
    "probe",
    [
        {"httpGet": {"path": "/ping", "port": 8000}},
        {"httpGet": {"path": "health", "port": 8000}},
        {"exec": {"command": ["curl", "-f", "http://localhost:8000/health"]}},
        script("curl -f localhost:$PORT/health"),
        script('curl -f "$UNSEEN/health" || exit 1'),
        script("curl -f $URL"),
        script("check $UNSEEN/health"),
        script("python3 -c \"urlopen('http://localhost:%s/health' % port)\""),
        script("curl -f http://omni-head:8000/health"),
        script("nc -z localhost 6379 && printf 'GET /health HTTP/1.0' | nc localhost 8000"),
        script("wget -qO- http://[::1]:${UNSEEN:-8000}/health/"),
        script("python3 -c \"HTTPConnection('localhost', 8000).request('GET', '/health')\""),
    ],
)
def test_the_health_check_is_recognized_in_its_other_forms(probe):
    env = [{"name": "PORT", "value": "8000"}, {"name": "URL", "value": "localhost:8000/ping"}]
    site = settled(shared(livenessProbe=probe | {"periodSeconds": 7}, env=env))
    head, worker = (built(site, name)["containers"][0] for name in "ab")
    asked = {"httpGet": {"path": "/version", "port": 8000}, "periodSeconds": 7}
    assert (head["livenessProbe"], worker.get("livenessProbe")) == (asked, None)


@pytest.mark.parametrize("kind", ["readinessProbe", "startupProbe"])
@pytest.mark.parametrize(
    "probe",
    [
        {"tcpSocket": {"port": 8091}},
        {"httpGet": {"path": "/v1/models", "port": 8091}},
        {"exec": {"command": ["curl", "localhost:8091/v1/models"]}},
        {"exec": {"command": ["curl", "$(POD_IP):$(PORT)/health"]}},
        script("nc -z 127.0.0.1 $PORT"),
        script("</dev/tcp/localhost/8091"),
        script("nc -z $(hostname -i) 8091"),
        script("curl $URL"),
        script('API="http://localhost:8091"; curl -f $API/health'),
        script("curl localhost:${UNSEEN:=8091}/health"),
        script("nc -z localhost 6379 && curl localhost:8091/health"),
        script("curl localhost:9400/metrics; curl localhost:8091/health"),
        script("curl http://cache.svc:9000/health && curl localhost:8091/health"),
    ],
)
def test_the_apis_port_is_where_the_template_probes_it(kind, probe):
    env = [{"name": "PORT", "value": "8091"}, {"name": "URL", "value": "localhost:$(PORT)/health"}]
    site = settled(shared(command=["start.sh"], env=env, **{kind: probe}))
    head, worker = (built(site, name)["containers"][0] for name in "ab")
    assert (flag_value(head["args"], "--port"), head[kind]) == ("8091", probe)
    assert worker.get(kind) != probe


@pytest.mark.parametrize(
    "text",
    ["curl localhost:$UNSEEN/health", "nc -z localhost 6379; curl $API/health", "/health/check.sh"],
)
def test_a_probe_that_shows_no_port_leaves_that_to_another(text):
    other = {"httpGet": {"path": "/health", "port": 8091}}
    site = settled(shared(command=["start.sh"], readinessProbe=script(text), livenessProbe=other))
    assert flag_value(built(site, "a")["containers"][0]["args"], "--port") == "8091"


@pytest.mark.parametrize(
    ("text", "is_for_workers"),
    [
        ("curl localhost:8000/metrics", False),
        ("nc -z localhost 8000", False),
        ("nc -z $POD_IP 8000", False),
        ("ss -ltn | grep -q :8000", False),
        ("python3 /app/check.py --port 8000", False),
        ("nc -z localhost 6379", True),
        ("curl http://cache.svc:9000/health", True),
        ('test -f "$HOME/health"', True),
        ("curl localhost:9400/metrics", True),
        ("cat /opt/v1/version", True),
        ("nvidia-smi", True),
    ],
)
def test_workers_keep_only_the_commands_that_need_no_api(text, is_for_workers):
    site = settled(shared(livenessProbe=script(text)))
    head, worker = (built(site, name)["containers"][0] for name in "ab")
    assert (head["livenessProbe"], "livenessProbe" in worker) == (script(text), is_for_workers)


def test_a_probe_of_something_else_does_not_move_the_api():
    other, own = ({"httpGet": {"path": p, "port": n}} for p, n in [("/up", 9090), ("/ping", 8091)])
    site = settled(shared(readinessProbe=other, livenessProbe=own))
    assert flag_value(built(site, "a")["containers"][0]["args"], "--port") == "8091"


def test_a_probe_of_a_sidecars_health_is_left_as_it_is():
    probe = {"httpGet": {"path": "/health", "port": 9400}}
    site = settled(shared(args=["--port", "8091"], livenessProbe=probe))
    assert [built(site, name)["containers"][0]["livenessProbe"] for name in "ab"] == [probe] * 2


@pytest.mark.parametrize(
    "container",
    [
        {"args": ["--ssl-certfile", "tls.crt"]},
        {"command": ["start.sh"], "livenessProbe": script("curl -k https://localhost:8000/health")},
    ],
)
def test_a_head_that_serves_tls_is_probed_and_shown_so(container):
    site = settled(shared(**container))
    head = built(site, "a")["containers"][0]
    kinds = "startupProbe", "readinessProbe", "livenessProbe"
    assert {head[kind]["httpGet"]["scheme"] for kind in kinds} == {"HTTPS"}
    assert site.status().url.startswith("https://")


def test_a_port_that_a_wrapper_hides_loses_to_the_one_that_is_probed(serve_arguments):
    words = serve_arguments(shared(command=["own-port.sh"]), "a")
    assert flag_value(words, "--port") == "8000"


def test_a_flag_keeps_a_value_that_is_also_the_model(serve_arguments):
    document = shared(command=["start.sh", "org/m", "--download-dir", "org/m"])
    words = serve_arguments(document, "a")
    assert (words.count("org/m"), flag_value(words, "--download-dir")) == (2, "org/m")


def test_an_ipv6_head_is_given_an_address_that_fits_in_a_url(serve_arguments):
    words = serve_arguments(shared(), "a", "fd00::1")
    assert flag_value(words, "--omni-master-address") == "[fd00::1]"
    assert flag_value(words, "--host") == "::"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--deploy-config", "my.yaml"], "name yours in spec.vllmOmni.baseConfig"),
        (["--stage_id=1"], "--stage-id cannot be used, as Stagewire sets it"),
        (["other/m"], "it serves 'other/m'; remove that, or make it spec.vllmOmni.model"),
    ],
)
def test_what_a_template_must_leave_out_is_named(args, message):
    assert message in parse_pipeline(shared(args=args)).template_faults["a"]


@pytest.mark.parametrize("accelerator", [{"accelerator": {"type": "NVIDIA"}}, {}])
def test_a_templates_own_gpus_are_its_ranks(serve_arguments, accelerator):
    document = shared(resources={"limits": {"nvidia.com/gpu": 4}})
    document["spec"]["stages"][1] |= accelerator
    layout = settled(document).live("b")[0].plan.registration.layout
    assert layout["stages"][1] == [1, 1, 4, 4]
    assert "--tensor-parallel-size" not in serve_arguments(document, "a")  # it is for all stages


@pytest.mark.parametrize("port", [None, 8091, "api"])
def test_no_probe_of_the_head_fails_for_a_worker_and_no_worker_is_probed_at_the_api(port):
    probe = {"httpGet": {"path": "/health", "port": port}}
    probes = dict.fromkeys(["livenessProbe", "readinessProbe"] if port else [], probe)
    site = settled(shared(ports=[{"name": "api", "containerPort": 8091}], **probes))
    head, worker = (built(site, name) for name in "ab")
    assert head["enableServiceLinks"] is worker["enableServiceLinks"] is False
    head, worker = head["containers"][0], worker["containers"][0]
    assert head["livenessProbe"]["httpGet"]["path"] == "/version"
    assert head["readinessProbe"]["httpGet"]["path"] == "/health"
    assert ("livenessProbe" in worker, next(iter(worker["readinessProbe"]))) == (False, "exec")


def test_a_models_name_stays_text():
    spec = built(settled(omni(vllmOmni={"model": "$(HOME)", "args": ["--x"]})), "a")
    args = spec["containers"][0]["args"]
    assert (args[0], args[-1]) == ("$$(HOME)", "--x")
    assert '"$$(HOME)"' in spec["initContainers"][-1]["env"][-1]["value"]


def test_ports_that_others_choose_are_open_only_between_the_stages_concerned():
    def open_to(document, name):
        site = settled(document)
        declared = next(each for each in site.pipeline.spec.stages if each.name == name)
        found = ingress_ports(declared, [pod.plan for pod in site.pods])
        return {source for source, ports in found.items() if not ports}

    stages = [stage(name) for name in "abc"]
    assert [open_to(manifest(stages, [], vllmOmni={"model": "m"}), n) for n in "ab"] == [
        {"b", "c"},
        {"a"},
    ]
    mixed = manifest(stages, [edge(engine="Mooncake"), edge("b", "c")], networkPolicy=True)
    assert [open_to(mixed, name) for name in "abc"] == [{"b"}, {"a"}, set()]


@pytest.mark.parametrize(
    ("before", "after", "replaced"),
    [
        ({}, {"edges": [edge(engine="Mooncake")]}, "abc"),
        ({}, {"transport": {"protocol": "rdma"}}, ""),
        ({"edges": [edge(engine="Mooncake")]}, {"transport": {"protocol": "rdma"}}, "abc"),
        ({}, {"stages": [stage("a", accelerator={"type": "NVIDIA"}), stage("b"), stage("c")]}, "a"),
        ({}, {"stages": [stage("a", id=5), stage("b"), stage("c")]}, "abc"),
        ({}, {"stages": [stage("a", pool={"device": "cuda"}), stage("b"), stage("c")]}, ""),
    ],
)
def test_which_edits_replace_pods(before, after, replaced):
    fields = {"stages": [stage(name) for name in "abc"], "networkPolicy": False} | before
    site = settled(manifest(**fields))
    site.apply(manifest(**fields | after))
    assert "".join(step[1] for step in site.step()) == replaced


def test_an_id_may_not_be_anothers_position():
    with pytest.raises(InvalidSpec, match=r"stages\[0\].id: two stages have the same id"):
        parse_pipeline(manifest([stage("a", id=1), stage("b")]))


def test_the_pools_device_follows_the_engine_and_then_the_accelerator():
    gpu = {"accelerator": {"type": "NVIDIA"}, "ranks": 2}
    stages = [stage("a"), stage("b", **gpu), stage("c", pool={"device": "cpu"}, **gpu), stage("d")]
    edges = [edge("b", "c", engine="Mooncake"), edge("a", "d", engine="Yuanrong")]
    assert [
        each.pods[0].engine_pool
        for each in settled(manifest(stages, edges, networkPolicy=True)).status().stages
    ] == [
        "256Mi of npu memory",
        "128Mi of cuda memory for each of 2 ranks",
        "128Mi of cpu memory for each of 2 ranks",
        "256Mi of npu memory",
    ]


def test_an_accelerator_adds_only_what_the_template_lacks():
    own = {
        "name": "main",
        "env": [{"name": "HCCL_IF_IP", "value": "10.0.0.1"}],
        "resources": {"limits": {"huawei.com/Ascend910": 8}},
        "volumeMounts": [{"name": "mine", "mountPath": "/dev/shm/"}],
    }
    fields = {"template": {"spec": {"containers": [own]}}, "accelerator": {"type": "Ascend"}}
    (main,) = built(settled(manifest([stage("a", **fields)], [])), "a")["containers"]
    assert main["resources"] == {
        kind: {"huawei.com/Ascend910": 8} for kind in ("limits", "requests")
    }
    assert [each for each in main["env"] if not each["name"].startswith("STAGEWIRE")] == own["env"]
    assert [mount["mountPath"] for mount in main["volumeMounts"]] == [
        *("/dev/shm/", "/etc/hccn.conf", "/etc/ascend_install.info"),
        *("/usr/local/Ascend/driver", "/run/stagewire"),
    ]


@pytest.mark.parametrize(
    ("command", "python"),
    [
        (["/entrypoint.sh", "vllm", "serve"], ["/entrypoint.sh", "python3"]),
        (["/venv/bin/python3.12", "-m", "app"], ["/venv/bin/python3.12"]),
        (["sh", "-c", "python"], ["python3"]),
    ],
)
def test_init_steps_start_python_as_the_stage_would(command, python):
    template = {"spec": {"containers": [{"name": "main", "command": command}]}}
    document = omni({"template": template}, edges=[edge(engine="Mooncake")], networkPolicy=True)
    spec = built(settled(document), "a")
    assert [step["command"][:-2] for step in spec["initContainers"][2:]] == [python, python]
