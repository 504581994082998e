"""What the parser, the planner and the pod builder make of spec.vllm."""

import json
import sys

import pytest
from msgspec.structs import replace

from stagewire.protocol.control import Report, Warnings
from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.manifest import read_pipelines
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.template import Template
from stagewire_operator.integrations import integration_of
from stagewire_operator.local.command import resolve
from stagewire_operator.local.pod import LocalPod
from stagewire_operator.local.programs import Programs
from stagewire_operator.plan.autoscale import backlog
from stagewire_operator.plan.events import warning_events
from stagewire_operator.plan.planner import plan
from stagewire_operator.plan.world import Phase
from tests.specs import NEW, edge, stage, vllm
from tests.unit.planning import figures, pod_of, settled

OWNER = {"metadata": {"name": "p-a", "namespace": "n", "uid": "uid-a"}}
OURS = "--kv-transfer-config"


def with_container(pod=None, **container):
    return {"template": {"spec": {"containers": [{"name": "main", **container}], **(pod or {})}}}


def built(document, name="prefill"):
    site = settled(document)
    return pod_of(site, site.live(name)[0].plan)["spec"]


def main_of(document, name="prefill"):
    return built(document, name)["containers"][0]


def checked(document):
    return read_pipelines(json.dumps(document).encode())[0]


@pytest.fixture
def arguments_of(serve_arguments):
    def run(document, host="10.0.0.1"):
        words = serve_arguments(document, "prefill", host)
        at = words.index(OURS)
        assert json.loads(words[at + 1])["kv_role"] == "kv_producer"
        return " ".join(words[:at] + words[at + 2 :])

    return run


SH = ["/bin/sh", "-c"]
SCRIPT = """\
set -e  # don't run vllm serve twice
echo "starting vllm serve" >&2; echo or vllm serve >&2
export A='b c'
X=1 exec vllm serve "$MODEL" \\
    --own "$A" \\
"""


@pytest.mark.parametrize(
    ("container", "own"),
    [
        ({}, ""),
        ({"args": ["--own", "b c"]}, " --own b c"),
        ({"args": ["org/m", "--own"]}, " --own"),
        ({"args": ["serve", "org/m", "--own"]}, " --own"),
        ({"args": ["vllm", "serve", "--own"]}, " --own"),
        ({"command": ["vllm", "serve", "org/m", "--own"]}, " --own"),
        ({"command": ["vllm"], "args": ["serve", "$(MODEL)", "--own"]}, " --own"),
        ({"command": ["env", "A=1", "bin/vllm", "serve"], "args": ["--own"]}, " --own"),
        ({"command": ["start.sh"], "args": ["--own"]}, " --own"),
        ({"command": ["sh"], "args": ["bin/start.sh", "org/m", "--own"]}, " --own"),
        ({"command": SH, "args": ["vllm serve org/m --own"]}, " --own"),
        ({"command": [*SH, "vllm serve --own 2>&1 | cat"]}, " --own"),
        ({"args": [*SH, "vllm serve ${MODEL} >/dev/stdout --own; true"]}, " --own"),
        ({"command": ["bash", "-euo", "pipefail", "-c", "--"], "args": [SCRIPT]}, " --own b c"),
        (
            {"command": SH, "args": ["if false; then vllm serve -x; else vllm serve --own; fi"]},
            " --own",
        ),
        (
            {"command": SH, "args": ["(vllm serve --own $(echo 'a)' | tr -d ')') & wait)"]},
            " --own a",
        ),
        (
            {"command": SH, "args": ['vllm serve --own \'{"a": "b; c"}\' # --not']},
            ' --own {"a": "b; c"}',
        ),
        ({"command": [*SH, 'exec vllm serve "$@"']}, ""),
        ({"command": [*SH, 'exec start.sh "$@"', "--"], "args": ["--own"]}, " --own"),
        ({"command": [*SH, 'exec vllm serve org/m "$@"', "--"], "args": ["--own"]}, " --own"),
        ({"command": [*SH, 'exec "$@"', "--", "vllm", "serve", "org/m", "--own"]}, " --own"),
        ({"command": ["opaque.sh"]}, " --own"),
        ({"command": ["nice", "-n", "5", "opaque.sh"]}, " --own"),
        ({"command": [*SH, 'export PYTHONPATH="$(echo a b):$PYTHONPATH"; vllm serve']}, ""),
        ({"command": [*SH, "# export PYTHONPATH=/a\nPYTHONPATH=/b true; vllm serve"]}, ""),
        ({"command": [*SH, "true running vllm serve now; vllm serve"]}, ""),
        ({"command": [*SH, "export FLAG=org/m; vllm serve $FLAG"]}, ""),
        ({"args": ["--speculative-config.model", "org/m"]}, " --speculative-config.model org/m"),
        ({"command": [*SH, "opaque.sh"]}, " --own"),
        ({"command": [*SH, 'eval "exec vllm serve org/m $NONE $@"', "--", "--own"]}, " --own"),
        ({"command": [*SH, "true && sh -c 'vllm serve org/m --own'"]}, " --own"),
        ({"command": [*SH, 'RUN="vllm serve org/m --own"; exec $RUN']}, " --own"),
        ({"command": ["bash", "-c", 'A=(--own "b c"); vllm serve "${A[@]}"']}, " --own b c"),
        ({"command": [*SH, "cat <<E >f\nit's\nE\nvllm serve --own 'b'"]}, " --own b"),
        ({"command": [*SH, "vllm serve $MODEL_AND_FLAG"]}, " --own"),
        ({"command": [*SH, "vllm serve $FLAG"]}, " --own"),
        ({"command": ["vllm", "serve", "--own", "org/m"]}, " --own"),
        ({"command": ["vllm", "serve", "--own", "b", "$(MODEL)"]}, " --own b"),
        ({"args": ["--served-model-name", "b", "org/m"]}, " --served-model-name b org/m"),
        ({"args": ["--tokenizer", "org/m", "org/m"]}, " --tokenizer org/m"),
    ],
)
def test_commands_as_people_write_them_get_the_model_and_the_flags(arguments_of, container, own):
    values = {"MODEL": "org/m", "FLAG": "--own", "MODEL_AND_FLAG": "org/m --own"}
    prefill = with_container(env=[{"name": n, "value": v} for n, v in values.items()], **container)
    found = arguments_of(vllm(prefill, args=["--both", "it's $x"]))
    assert found == f"org/m --both it's $x{own} --port 8000"


def test_a_model_may_be_named_by_a_flag(arguments_of):
    server = [sys.executable, "-u", "-m", "vllm.entrypoints.openai.api_server"]
    scripted = {"command": [*SH, " ".join(server)]}
    for container in ({"command": server}, scripted, {"args": ["--model", "org/m"]}):
        assert arguments_of(vllm(with_container(**container))) == "--model org/m --port 8000"


def test_a_plain_command_shows_its_flags_and_a_script_is_left_as_it_is():
    assert OURS in main_of(vllm())["args"]
    main = main_of(vllm(with_container(command=SH, args=[SCRIPT])))
    assert (main["command"], main["args"]) == (SH, [SCRIPT])


@pytest.mark.parametrize("args", [[], ["--host", "0.0.0.0"]])
def test_a_pod_with_an_ipv6_address_listens_there(arguments_of, args):
    assert arguments_of(vllm(with_container(args=args)), "fd00::1").endswith(" --host ::")


def test_a_models_name_stays_text(arguments_of):
    for container in ({}, {"command": [*SH, "vllm serve"]}):
        document = vllm(with_container(**container))
        document["spec"]["vllm"]["model"] = "$(STAGEWIRE_STAGE);'`x`"
        assert arguments_of(document) == "$(STAGEWIRE_STAGE);'`x` --port 8000"


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ([], "nc -z localhost 6379"),
        ([], "nc -z localhost 6379 && curl localhost:8000/health"),
        ([], "curl localhost:9400/metrics && curl localhost:8000/health"),
        (["start.sh"], "nc -z localhost 6379 && nc -z localhost 8000"),
    ],
)
def test_a_probe_of_a_sidecar_does_not_move_vllm_to_its_port(command, text):
    probe = {"exec": {"command": [*SH, text]}}
    main = main_of(vllm(with_container({}, command=command, readinessProbe=probe)))
    assert main["ports"][0]["containerPort"] == 8000


def test_a_config_file_may_hold_the_port_that_a_command_probes():
    probe = {"exec": {"command": ["nc", "-z", "localhost", "8091"]}}
    main = main_of(vllm(with_container({}, args=["--config", "v.yaml"], readinessProbe=probe)))
    assert main["ports"][0]["containerPort"] == 8091


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("flag", ["--port $PORT", "--port ${UNSEEN:-8080}"])
def test_the_templates_port_and_its_probes_stay_together(arguments_of, on_host, flag):
    probe = {"httpGet": {"path": "/health", "port": 8080}}
    script = {"command": [*SH, f"vllm serve {flag}"], "env": [{"name": "PORT", "value": "8080"}]}
    document = vllm(with_container({"hostNetwork": on_host}, readinessProbe=probe, **script))
    main = main_of(document)
    port = main["ports"][0]["containerPort"]
    assert (port == 8080) != on_host
    assert arguments_of(document).endswith(f" --port {port}")
    assert [main[f"{kind}Probe"]["httpGet"]["port"] for kind in ("readiness", "startup")] == [
        port
    ] * 2


@pytest.mark.parametrize(
    ("container", "said"),
    [
        ({"command": [*SH, "export PYTHONPATH=/a; vllm serve"]}, "append :$PYTHONPATH"),
        ({"command": [*SH, "PYTHONPATH=/a vllm serve"]}, "append :$PYTHONPATH"),
        ({"command": ["start.sh", "--model", "other"]}, "it serves 'other'"),
        (
            {"command": [*SH, "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True; x"]},
            "or add --enable-cumem-allocator",
        ),
        ({"command": [*SH, "eval 'vllm serve other'"]}, "it serves 'other'"),
        (
            {"command": [*SH, "vllm serve $A"], "env": [{"name": "A", "value": "-x --api-key k"}]},
            "--api-key cannot be used",
        ),
        (
            {"env": [{"name": "PYTORCH_CUDA_ALLOC_CONF", "value": "expandable_segments:True"}]},
            "or add --enable-cumem-allocator",
        ),
        ({"args": ["--kv-offloading-size", "8"]}, "it would replace Stagewire's connector"),
        ({"args": ["--distributed-executor-backend=ray"]}, "does not run under Ray"),
        ({"args": ["org/other"]}, "it serves 'org/other'; remove that, or make it spec.vllm.model"),
        ({"command": [*SH, "vllm serve --model=other"]}, "it serves 'other'"),
        ({"args": ["--kv_transfer_config", "{}"]}, f"{OURS} cannot be used, as Stagewire sets it"),
        ({"args": [f"{OURS}.kv_role=kv_both"]}, f"{OURS} cannot be used"),
        ({"args": ["--api-key", "k"]}, "set the variable VLLM_API_KEY instead"),
        ({"command": [*SH, "vllm serve -pp 2"]}, "-pp cannot be used"),
        ({"args": ["--headless"]}, "--headless cannot be used"),
        ({"args": ["--host", "localhost"]}, "could not reach a loopback address"),
        ({"lifecycle": {"preStop": {"exec": {"command": ["/stop"]}}}}, "lifecycle.preStop"),
    ],
)
def test_check_names_what_cannot_work(container, said):
    with pytest.raises(InvalidSpec) as raised:
        checked(vllm(decode=with_container(**container)))
    assert str(raised.value).startswith("spec.stages[1].template.spec.containers[0]")
    assert said in str(raised.value)


@pytest.mark.parametrize(
    ("word", "named"), [("--nnodes=2", "--nnodes"), ("--model=x", "a model"), ("x", "a model")]
)
def test_a_fault_in_the_shared_flags_is_named_once(word, named):
    with pytest.raises(InvalidSpec, match=rf"^spec.vllm.args: {named} cannot be used[^\n]*$"):
        checked(vllm(args=[word]))


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("vllm serve", "--tensor-parallel-size 4"),
        ('A=(-dp 4); vllm serve "${A[@]}"', "-dp 4"),
        ("vllm serve -tp 2 -dp ${UNSEEN:-2}", "-tp 2 -dp 2"),
    ],
)
def test_a_size_that_only_the_script_knows_is_kept(arguments_of, script, flags):
    gpus = {"limits": {"nvidia.com/gpu": 4}}
    document = vllm(with_container(command=["bash", "-c", script], resources=gpus))
    assert arguments_of(document) == f"org/m {flags} --port 8000"
    assert parse_pipeline(document).spec.stages[0].ranks == 4


@pytest.mark.parametrize(
    ("fields", "limits", "args", "gpus", "flags"),
    [
        ({}, {"nvidia.com/gpu": 4}, [], 4, "--tensor-parallel-size 4 "),
        (
            {"accelerator": {"type": "NVIDIA"}},
            {"nvidia.com/gpu": "4"},
            [],
            "4",
            "--tensor-parallel-size 4 ",
        ),
        ({"accelerator": {"type": "NVIDIA", "count": 2}}, {}, [], "2", "--tensor-parallel-size 2 "),
        ({"accelerator": {"type": "NVIDIA"}}, {}, ["-tp", "2", "-dp", "2"], "4", "-tp 2 -dp 2 "),
        ({}, {"nvidia.com/gpu": 2}, ["--data_parallel_size=2"], 2, "--data_parallel_size=2 "),
        ({}, {"nvidia.com/gpu": 1}, [], 1, ""),
    ],
)
def test_devices_and_ranks_agree(arguments_of, fields, limits, args, gpus, flags):
    document = vllm(with_container(args=args, resources={"limits": limits}) | fields)
    assert arguments_of(document) == f"org/m {flags}--port 8000"
    assert main_of(document)["resources"]["limits"]["nvidia.com/gpu"] == gpus
    assert parse_pipeline(document).spec.stages[0].ranks == int(gpus)


@pytest.mark.parametrize(
    ("args", "edges", "size"),
    [
        ([], [], "1Gi"),
        (["--max-model-len", "2048"], [], "256Mi"),
        (["--max-model-len=4K"], [edge("prefill", "decode", inFlight=9)], "512Mi"),
        (["--max-model-len", "131072"], [], "2Gi"),
        (["--max-model-len", "auto"], [], "1Gi"),
        ([], [edge("prefill", "decode", payloadSize="5Gi")], "5Gi"),
    ],
)
def test_the_edge_is_sized_by_the_longest_prompt_unless_it_says(args, edges, size):
    (found,) = parse_pipeline(vllm(args=args, edges=edges)).spec.edges
    assert (str(found), found.payload_size) == ("prefill -> decode", size)


def test_mooncake_over_tcp_leaves_the_device_to_vllm():
    def device(**spec):
        edges, gpu = (
            [edge("prefill", "decode", engine="Mooncake")],
            {"accelerator": {"type": "NVIDIA"}},
        )
        return (
            settled(vllm(gpu, edges=edges, networkPolicy=True, **spec))
            .live("prefill")[0]
            .plan.agent.engines.device
        )

    assert (device(), device(transport={"protocol": "rdma"})) == ("cpu", "cuda")


def test_a_pod_keeps_its_own_settings_and_gets_the_rest():
    own = {
        "envFrom": [{"secretRef": {"name": "hf"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/root/.cache/huggingface"}],
        "lifecycle": {"preStop": {"exec": {"command": [*SH, "sleep 15"]}}},
        "livenessProbe": {"tcpSocket": {"port": 8000}},
    }
    volume = {"name": "models", "persistentVolumeClaim": {"claimName": "models"}}
    pod = built(vllm(with_container({"volumes": [volume]}, **own)))
    main = pod["containers"][0]
    assert (pod["enableServiceLinks"], pod["volumes"][0]) == (False, volume)
    assert [main[name] for name in ("envFrom", "livenessProbe")] == [
        own["envFrom"],
        own["livenessProbe"],
    ]
    assert "/dev/shm" in [mount["mountPath"] for mount in main["volumeMounts"]]
    assert main["lifecycle"] == {"preStop": {"httpGet": {"path": "/released", "port": 20002}}}
    assert main["startupProbe"]["periodSeconds"] * main["startupProbe"]["failureThreshold"] == 3600
    assert pod["initContainers"][-1]["envFrom"] == own["envFrom"]  # which may have a PYTHONPATH


def test_the_router_runs_our_image_and_learns_only_the_api_key():
    key = {"name": "VLLM_API_KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    prefill = with_container(
        env=[key, {"name": "A", "value": "b"}], envFrom=[{"secretRef": {"name": "t"}}]
    )
    router = {"name": "router", **with_container(args=["--policy", "round_robin"])}
    main = main_of(vllm(prefill, others=[router]), "router")
    assert (main["image"], main["args"]) == ("ours", ["--policy", "round_robin"])
    assert main["securityContext"]["runAsNonRoot"]
    assert main["envFrom"] == [{"secretRef": {"name": "t"}, "prefix": "WORKERS_"}]
    assert [v for v in main["env"] if "STAGEWIRE" not in v["name"]] == [
        key | {"name": "WORKERS_VLLM_API_KEY"}
    ]


def test_a_key_that_refers_to_other_variables_reaches_the_router():
    values = {"A": "x", "UNUSED": "y", "B": "$(A)$$(A)", "VLLM_API_KEY": "k-$(B)"}
    prefill = with_container(env=[{"name": n, "value": v} for n, v in values.items()])
    router = Template.read({"spec": {"containers": [main_of(vllm(prefill), "router")]}})
    variables = resolve(router.spec.containers[0], {})[1]
    assert variables["WORKERS_VLLM_API_KEY"] == "k-x$(A)"
    assert "y" not in variables.values()


def test_other_stages_run_as_they_are_written():
    assert "command" not in main_of(vllm(others=[stage("client")]), "client")


def test_a_local_run_keeps_workers_on_loopback_and_apart(tmp_path):
    document = vllm(
        *[with_container(args=["--host", "0.0.0.0"], resources={"limits": {"nvidia.com/gpu": 2}})]
        * 2
    )
    site = settled(document)
    programs, found = Programs(integration_of(site.pipeline.spec), "0.0.0.0"), {}
    for declared in site.pipeline.spec.stages:
        pod = LocalPod(site.live(declared.name)[0].plan, "a", tmp_path / "secret", lambda: None)
        first = Template.read(declared.template).spec.containers[0]
        container = programs.prepare(declared, first, pod)
        found[declared.name] = resolve(container, {"STAGEWIRE_HOST": "127.0.0.1"})
    assert " ".join(found["decode"][0]).endswith("--host 127.0.0.1 --port 8000")
    assert [found[name][1]["CUDA_VISIBLE_DEVICES"] for name in ("prefill", "decode")] == [
        "0,1",
        "2,3",
    ]
    assert found["router"][1]["STAGEWIRE_LISTEN"] == "0.0.0.0"


def servers(site, router):
    return {server.uid for server in site.routes[router.uid].servers}


def test_the_status_has_the_url():
    assert settled(vllm(), namespace="n").previous.url == "http://p-router.n.svc:8000/v1"


def test_a_router_is_told_of_ready_servers_and_a_stopping_one_waits_for_it():
    site = settled(vllm({"replicas": 2}))
    (router,), (first, second), (decode,) = map(site.live, ("router", "prefill", "decode"))
    assert servers(site, router) == {first.uid, second.uid, decode.uid}
    site.change(first, phase=Phase.STARTING)
    site.change(second, terminating=True)
    assert servers(site, router) == {decode.uid}

    def is_in_use(using):
        site.reported["using"] = using
        return site.routes[second.uid].in_use

    assert (is_in_use(None), is_in_use((second.uid,)), is_in_use((decode.uid,))) == (
        True,
        True,
        False,
    )
    assert site.routes[first.uid].in_use
    site.change(router, terminating=True)
    assert (is_in_use((second.uid,)), is_in_use(None)) == (True, False)


@pytest.mark.parametrize(
    "edit", [{"args": ["--new"]}, {"prefill": {"template": NEW}, "decode": {"template": NEW}}]
)
def test_a_rollout_pairs_no_two_revisions_and_stops_the_router_first(edit):
    site = settled(vllm())
    old = {pod.uid for pod in site.pods}
    site.busy = {uid: figures(executing=1) for uid in old}  # as under a client that never pauses
    site.apply(vllm(**edit))
    stops = []
    for _ in range(12):
        stops += [step for step in site.step() if step.startswith("-")]
        for router in site.live("router"):
            assert {uid in old for uid in servers(site, router)} <= {router.uid in old}
        site.now += 6
        site.become_ready()
        site.finish_draining()
    assert stops == ["-router0", "-prefill0", "-decode0"]


def test_an_edit_to_one_stage_replaces_only_that():
    site = settled(vllm())
    site.apply(vllm(decode={"template": NEW}))
    assert site.settle() == [["+decode0"], ["-decode0"]]


def test_a_server_without_the_connector_gets_no_requests():
    site = settled(vllm())
    site.change(site.live("decode")[0], node="node")
    assert "NoConnector" in [condition.reason for condition in site.status().conditions]
    assert len(servers(site, site.live("router")[0])) == 1
    site.reported["has_reported_load"] = True
    assert len(servers(site, site.live("router")[0])) == 2


def test_agents_that_are_too_old_are_named():
    site = settled(vllm())
    site.reported["protocol"] = 1
    obstacle = plan(site.pipeline, site.world(reports=site.reports())).obstacles["router"]
    assert "too old for spec.vllm" in obstacle.message


def test_the_backlog_is_the_engines_own_queue():
    site = settled(vllm())
    site.busy = {
        site.live("prefill")[0].uid: figures("decode", backlog=90),
        site.live("decode")[0].uid: figures(queued=3, executing=2),
    }
    assert backlog("decode", site.world()) == 5


def test_warnings_become_events_once():
    pod, quiet = settled(vllm()).live("decode")[0].plan, Report("", None, {}, {}, {}, {})

    def events(before, after):
        reports = (
            replace(quiet, warnings={"Why": Warnings(n, "what")} if n else {})
            for n in (before, after)
        )
        return [(e.reason, e.message.partition(": ")[2]) for e in warning_events(pod, *reports)]

    assert [events(0, 1), events(1, 1), events(1, 4), events(4, 1)] == [
        [("Why", "what")],
        [],
        [("Why", "what (3 times)")],
        [("Why", "what")],
    ]
