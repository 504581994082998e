"""`stagewire run` and `stagewire check`, as a user runs them."""

import contextlib
import os
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from dev import ROOT
from dev.rig import wait_until
from tests.examples import PROMPT, reference_answer, reference_transcript
from tests.specs import edge, manifest

STAGEWIRE = Path(sys.executable).with_name("stagewire")


def stage(name, source, container=None, **fields):
    main = {"name": "main", "command": ["python", "-c", source], **(container or {})}
    return {"name": name, "template": {"spec": {"containers": [main]}}, **fields}


@pytest.fixture
def cli(tmp_path, own_processes):
    """Starts the command on a manifest, and checks afterwards that it left nothing behind."""
    before = set(Path("/dev/shm").glob("stagewire-*"))

    with contextlib.ExitStack() as stack:

        def start(verb, stages, *options, edges=(), **spec):
            edges = [{"from": x, "to": y, "payloadSize": "1Mi"} for x, y in edges]
            manifest = {"apiVersion": "stagewire.dev/v1alpha1", "kind": "StagePipeline"}
            manifest |= {
                "metadata": {"name": "p"},
                "spec": {"stages": stages, "edges": edges, **spec},
            }
            (tmp_path / "p.yaml").write_text(yaml.dump(manifest))
            process = subprocess.Popen(
                [STAGEWIRE, verb, "p.yaml", *options],
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
    wait_until(lambda: not own_processes(), "its processes to end", seconds=2)
    assert set(Path("/dev/shm").glob("stagewire-*")) <= before


def finish(process):
    return process.stdout.read(), process.wait()


def test_run_shares_memory_between_its_stages(cli):
    send = "import stagewire, numpy; stagewire.connect().put('b', 'k', numpy.ones(1 << 16))"
    get = (
        "import stagewire; wire = stagewire.connect(); value = wire.get('a', 'k');"
        "print(value.sum(), 'with', wire.figures().inbound['a'].used, 'bytes in this pool')"
    )
    transport = {"sameNode": "SharedMemory", "tls": True, "checksum": True}
    stages = [stage("a", send), stage("b", get)]
    output, status = finish(cli("run", stages, "--until=b", edges=["ab"], transport=transport))
    assert (status, "65536.0 with 0 bytes in this pool" in output) == (0, True)


def test_until_stops_everything_with_that_stages_status(cli):
    send = (
        "import os, stagewire; stagewire.connect().offer('b', os.environ['STAGEWIRE_REPLICA'], 1)"
    )
    take = "import stagewire as s; print(sorted(s.connect().take('a') for _ in 'xy')); exit(7)"
    stages = [
        stage("a", send, replicas=2),
        stage("b", take),
        stage("c", "import signal; signal.pause()"),
    ]
    output, status = finish(cli("run", stages, "--until", "b", edges=["ab"]))
    assert "[b-0] [('0', 1), ('1', 1)]\n" in output
    assert status == 7


def test_programs_get_the_environment_of_a_pod_in_the_current_folder(cli, tmp_path):
    source = "import os, sys; print(os.getcwd(), *sys.argv[1:], os.environ['GREETING'])"
    container = {
        "args": [
            "$(STAGEWIRE_PIPELINE)/$(STAGEWIRE_STAGE)",
            "$(STAGEWIRE_HOST)",
            "$$(X)",
            "$(STAGEWIRE_PORT_MY_API)",
        ],
        "env": [{"name": "GREETING", "value": "hi-$(STAGEWIRE_REPLICA)"}],
    }
    ports = [{"name": "my-api", "port": 18123}]
    output, status = finish(cli("run", [stage("a", source, container, replicas=2, ports=ports)]))
    lines = sorted(line.split() for line in output.splitlines() if line.startswith("[a-"))
    assert [line[:5] + line[6:] for line in lines] == [
        [f"[a-{n}]", str(tmp_path), "p/a", "127.0.0.1", "$(X)", f"hi-{n}"] for n in range(2)
    ]
    assert lines[0][5] != lines[1][5]
    assert status == 0


def test_a_program_that_fails_is_restarted(cli):
    source = "import os; os.path.exists('ran') or (open('ran', 'w'), exit(3)); print('second time')"
    output, status = finish(cli("run", [stage("a", source)]))
    assert "a-0 exited with status 3; restarting" in output
    assert ("[a-0] second time" in output, status) == (True, 0)


@pytest.mark.parametrize("ending", ["os._exit(0)", "signal.pause()"])
def test_a_programs_shared_memory_goes_with_it(cli, ending):
    """As vLLM's does not by itself, since its workers are killed."""
    source = (
        "import os, signal; from multiprocessing.shared_memory import SharedMemory\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "memory = SharedMemory(create=True, size=1)\n"
        "os.fork() or signal.pause()\n"
        f"print(memory.name, flush=True); {ending}"
    )
    process = cli("run", [stage("a", source)])
    name = next(line for line in process.stdout if line.startswith("[a-0] psm_")).split()[1]
    if "pause" in ending:
        process.terminate()
    finish(process)
    assert not Path("/dev/shm", name).exists()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_process_or_file_behind(cli, signum):
    source = (
        "import signal, subprocess, stagewire\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "subprocess.Popen(['sleep', '100'])\n"
        "subprocess.Popen(['sleep', '100'], start_new_session=True)\n"
        "stagewire.connect().put('a', 'undelivered', 1)\n"
        "print('up')\n"
        "signal.pause()"
    )
    process = cli("run", [stage("a", source)], edges=["aa"])
    assert "[a-0] up\n" in iter(process.stdout.readline, "")
    process.send_signal(signum)
    assert "[stagewire] stopping\n" in iter(process.stdout.readline, "")
    if signum != signal.SIGINT:
        process.send_signal(signum)  # a second one does not wait
    assert finish(process) == ("", 128 + signum)


@pytest.mark.parametrize(
    ("container", "options", "message"),
    [
        ({"command": ["no-such-program"]}, [], "cannot run 'no-such-program'"),
        ({"command": None}, [], "containers[0].command"),
        ({}, ["--until", "z"], "'z' is not a stage"),
    ],
)
def test_what_cannot_run_is_a_clear_error(cli, container, options, message):
    output, status = finish(cli("run", [stage("a", "", container)], *options))
    assert message in output
    assert "Traceback" not in output
    assert status != 0


def test_check_prints_the_plan(cli):
    output, status = finish(
        cli("check", [stage("a", "", replicas=3), stage("b", "")], edges=["ab"])
    )
    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert any(row.startswith("a 3 ") and "data 20001" in row for row in rows)
    assert "a -> b 1Mi 4 4Mi 4Mi 300s Stream" in rows
    assert status == 0


def test_a_local_run_opens_no_engine_port_that_the_manifest_wants_closed(tmp_path):
    document = manifest(
        [stage("a", ""), stage("b", "")], [edge(engine="Mooncake")], networkPolicy=True
    )
    (tmp_path / "p.yaml").write_text(yaml.dump(document))
    done = subprocess.run([STAGEWIRE, "run", tmp_path / "p.yaml"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Mooncake listens on every interface" in done.stderr


def test_check_names_the_field(cli):
    output, status = finish(cli("check", [stage("a", "")], edges=["ab"]))
    assert "spec.edges[0].to: unknown stage 'b'" in output
    assert status == 1


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("example", "expected"),
    [("chat", lambda: reference_answer(PROMPT)), ("speech", reference_transcript)],
)
def test_the_examples_say_what_their_models_do_in_one_process(example, expected):
    expected = expected()  # first, as it downloads the model
    output = subprocess.check_output(
        [STAGEWIRE, "run", "pipeline.yaml", "--until", "front"],
        cwd=ROOT / "examples" / example,
        env=os.environ | {"PROMPT": PROMPT, "AUDIO": "sample.wav"},
        text=True,
    )
    said = [line.removeprefix("[front-0] ") for line in output.splitlines() if "[front-0]" in line]
    assert "\n".join(said).endswith(expected)


def test_run_starts_the_pods_of_a_replica_together_and_again_together(cli):
    source = """
import os, pathlib, signal, sys
index, leader = os.environ["STAGEWIRE_POD_INDEX"], os.environ["STAGEWIRE_LEADER_PORT"]
starts = pathlib.Path(f"starts-{index}")
first = not starts.exists()
starts.touch()
if first and index == "0":
    signal.pause()
while not pathlib.Path("starts-0").exists():
    pass
print("leader", leader, "first" * first)
sys.exit(first)
"""
    process = cli("run", [stage("a", source, podsPerReplica=2)])
    lines = [line.split() for line in process.communicate()[0].splitlines() if "] leader" in line]
    assert process.returncode == 0
    assert sorted(line[0] for line in lines) == ["[a-0-1]", "[a-0-1]", "[a-0]"]
    assert len({line[2] for line in lines}) == 1


SOURCES = """
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {MODEL: "$(kept)", LEVEL: "1", EMPTY: }
---
apiVersion: v1
kind: Secret
metadata: {name: keys}
data: {TOKEN: c2Vjw6k=}
stringData: {PLAIN: text}
---
"""


def test_run_applies_the_config_maps_and_secrets_in_its_file_and_names_the_others(tmp_path):
    sources = [
        {"configMapRef": {"name": "settings"}},
        {"secretRef": {"name": "keys"}, "prefix": "K"},
    ]
    sources += [
        {"configMapRef": {"name": name, "optional": name == "may"}} for name in ("may", "gone")
    ]
    token = {"name": "ONE", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "TOKEN"}}}
    main = {"envFrom": sources, "env": [{"name": "LEVEL", "value": "$(LEVEL)2"}, token]}
    show = "import os; print([*map(os.getenv, 'MODEL LEVEL EMPTY KTOKEN KPLAIN ONE'.split())])"
    (path := tmp_path / "p.yaml").write_text(
        SOURCES + yaml.dump(manifest([stage("a", show, main)], []))
    )
    output = subprocess.check_output([STAGEWIRE, "run", path], text=True)
    assert "['$(kept)', '12', '', 'secé', 'text', 'secé']" in output
    assert [line for line in output.splitlines() if "warning" in line] == [
        "[stagewire] warning: stage a: envFrom names ConfigMap gone, which is not in this file"
    ]


def test_reload_follows_edits_to_a_program_and_to_the_manifest(cli, tmp_path):
    def wait_for(text):
        assert any(text in line for line in process.stdout)

    (module := tmp_path / "mine.py").write_text("print('first')")
    process, path = cli("run", [stage("a", "import mine")], "--reload"), tmp_path / "p.yaml"
    wait_for("first")
    module.write_text("print('again')")
    wait_for("again")
    valid = path.read_text()
    path.write_text("{")
    wait_for("p.yaml is not valid, so the last one goes on")
    path.write_text(valid.replace("import mine", "print('edited')"))
    wait_for("[a-0] edited")
    process.terminate()
    assert finish(process)[1] == 128 + signal.SIGTERM


@pytest.mark.timeout(300)
def test_the_batching_example_decodes_requests_together_and_answers_each_as_if_alone():
    def ask(prompt):
        with direct.open(url, prompt.encode(), 200) as response:
            return response.read().decode()

    prompts = [PROMPT, "What is the capital of France?", "Name three colours."]
    expected = [f"{reference_answer(prompt)}\n" for prompt in prompts]
    argv = [STAGEWIRE, "run", "batching.yaml"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(
        argv, cwd=ROOT / "examples/chat", stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            url = next(line for line in run.stdout if "Uvicorn running" in line).split()[5]
            with ThreadPoolExecutor() as threads:
                answers = list(threads.map(ask, prompts))
        finally:
            run.terminate()
        assert "decoding 3 at once" in run.stdout.read()
    assert answers == expected
