"""The connector under vLLM-Omni's own callers, each in a process, reading the generated config."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import msgspec
import pytest
import yaml

from dev import ROOT
from dev.remote import Remote
from dev.rig import wait_until
from stagewire.addresses import free_port
from stagewire.omni.configure import configure
from stagewire.protocol.omni import Layout
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.integrations import integration_of
from tests.process.helpers import MiB, outbound, wait_empty
from tests.specs import manifest, stage

BASE = {
    "connectors": {"shm": {"name": "SharedMemoryConnector", "extra": {"codec_chunk_frames": 25}}},
    "stages": [
        {"stage_id": 0, "omni_kv_config": {"need_send_cache": True}},
        {
            "stage_id": 1,
            "omni_kv_config": {"need_recv_cache": True},
            "input_connectors": {"from_stage_0": "shm"},
        },
    ],
}


class StageProcess:
    """Pickles as the real one, which only its own process may import."""

    def __reduce__(self):
        return eval, ("__import__('tests.omni.callers').omni.callers.StageProcess",)


@pytest.fixture
def start(own_network, peers_folder):
    with contextlib.ExitStack() as stack:

        def start(*processes):
            """Each is a config's path, a stage's id, and an environment."""
            remotes = [Remote(env=env) for _, _, env in processes]
            for remote, (path, stage_id, _) in zip(remotes, processes, strict=True):
                stack.callback(remote.close)
                remote.start(StageProcess(), str(path), stage_id)
            for remote in remotes:
                remote.result()
            return remotes

        yield start


@pytest.fixture
def pods(start, make_rig, tmp_path):
    """Starts agents for stages a, b... and a process for each rank of each."""

    def make(replicas, ranks=(1, 1, 1), **edge):
        names = "abc"[: len(replicas)]
        sizes = {name: {"ranks": count} for name, count in zip(names, ranks, strict=False)}
        edges = [{"from": x, "to": y, "payloadSize": "16Mi", **edge} for x, y in ("ab", "bc")]
        rig = make_rig(edges[: len(names) - 1], stages=sizes)
        agents = [rig.add(name) for name, n in zip(names, replicas, strict=True) for _ in range(n)]
        rig.wait_connected()

        base = BASE | {"stages": [*BASE["stages"], {"stage_id": 2}][: len(names)]}
        (tmp_path / "base.yaml").write_text(yaml.safe_dump(base))
        omni = {"model": "m", "baseConfig": str(tmp_path / "base.yaml")}
        document = manifest([stage(name, **sizes[name]) for name in names], [], vllmOmni=omni)
        layout = integration_of(parse_pipeline(document).spec).layout({}, is_local=False)
        config = configure(msgspec.convert(layout, Layout))
        (path := tmp_path / "deploy.yaml").write_text(yaml.safe_dump(config))
        processes = [
            (path, names.index(pod.pod.plan.stage), _environment(pod, rank))
            for pod in agents
            for rank in range(pod.pod.plan.agent.place.ranks)
        ]
        return rig, agents, start(*processes)

    return make


def _environment(pod, rank):
    return {"STAGEWIRE_SOCKET": str(pod.socket), "LOCAL_RANK": str(rank)}


@pytest.mark.parametrize(
    ("ranks", "engine"), [((2, 1), "Stream"), ((1, 2), "Stream"), ((2, 1), "Mooncake")]
)
def test_the_kv_transfer_manager_with_unequal_tp_sizes(pods, ranks, engine):
    _, agents, processes = pods((1, 1), ranks, engine=engine)
    senders, receivers = processes[: ranks[0]], processes[ranks[0] :]
    wrong_hint = {"host": "127.0.0.9", "zmq_port": 1}
    for rank, receiver in enumerate(receivers):
        receiver.start("receive_kv", "r", 4, 1024, rank, wrong_hint)
    for rank, sender in enumerate(senders):
        sender.call("send_kv", "r", 4, 1024, rank)
    assert sum(receiver.result() for receiver in receivers) == 16 * MiB
    wait_empty(*agents)


def test_chunks_from_two_replicas_pass_through_three_stages_with_no_metadata(pods):
    _, agents, (first, second, middle, last) = pods((2, 1, 1))
    for caller in ("adapter", "plane"):
        for sender in (first, second):
            request = f"{caller}-{sender.pid}"
            last.start("receive_chunks", caller, request)
            middle.start("receive_chunks", caller, request, None, True)
            sender.call("send_chunks", caller, request, 25)
            assert (middle.result(), last.result()) == (25, 25)
        module, config, health = middle.call("connector", caller)
        assert (module, config["codec_chunk_frames"]) == ("stagewire.omni.connector", 25)
        assert (config["role"], health["puts"], health["errors"]) == ("receiver", 52, 0)
    wait_empty(*agents)


def test_the_orphans_of_aborted_requests_do_not_block_later_ones(pods):
    rig, (a, _), (sender, receiver) = pods((1, 1), payloadSize="5Mi")

    def evict_soon(routes):
        sooner = {k: msgspec.structs.replace(v, evict_after=1) for k, v in routes.outbound.items()}
        return msgspec.structs.replace(routes, outbound=sooner)

    rig.reroute = evict_soon
    rig.push()
    rig.wait_connected()
    for request in ("aborted", "later"):
        sender.call("send_kv", request, 4, 1024)
    assert receiver.call("receive_kv", "later", 4, 1024) == 16 * MiB
    assert outbound(a).expired == 1


def test_on_bare_hosts_only_the_connectors_name_and_a_token_change(start, tmp_path):
    """Two hosts on loopback, and the hints that the head gives, whose ports are not ours."""
    extra = {"host": "$HOST", "zmq_port": 50051, "rpc_port": "auto", "token": "$TOKEN"}
    extra |= {"protocol": "ascend", "device_name": "auto", "memory_pool_size": 64 * MiB}
    config = BASE | {"connectors": {"shm": {"name": "StagewireConnector", "extra": extra}}}
    (path := tmp_path / "deploy.yaml").write_text(yaml.safe_dump(config))
    here, there = ({"HOST": f"127.0.0.{n}", "TOKEN": "s3cret"} for n in (2, 3))
    before = set(Path("/dev/shm").glob("stagewire-*"))
    sender, receiver = start((path, 0, here), (path, 1, there))

    sender.call("send_kv", "r", 4, 1024)
    hint = {"host": "127.0.0.2", "zmq_port": 50151}
    assert receiver.call("receive_kv", "r", 4, 1024, 0, hint) == 16 * MiB
    for caller in ("adapter", "plane"):  # more instances from the same config
        sender.call("send_chunks", caller, caller, 12)
        assert receiver.call("receive_chunks", caller, caller) == 12
    sender.close()
    receiver.close()
    wait_until(lambda: set(Path("/dev/shm").glob("stagewire-*")) <= before, "the agents to end")


def test_stagewire_run_starts_a_head_and_its_workers(own_network, peers_folder, tmp_path):
    main = {"name": "main", "command": ["python", "-m", "tests.omni.serve"]}
    template, port = {"spec": {"containers": [main]}}, free_port("127.0.0.1")
    stages = [stage(name, template=template, pool={"size": "64Mi"}) for name in "abc"]
    stages[0]["ports"] = [{"name": "http", "port": port}]
    document = manifest(stages, [], vllmOmni={"model": "org/m", "baseConfig": "qwen3_omni_moe"})
    (tmp_path / "p.json").write_text(json.dumps(document))
    argv = [Path(sys.executable).with_name("stagewire"), "run", tmp_path / "p.json"]
    env = os.environ | {"PYTHONPATH": f"{peers_folder}:{os.environ.get('PYTHONPATH', '')}"}

    def ask(body=None):
        with contextlib.suppress(OSError):
            url = f"http://127.0.0.1:{port}/health"
            return urllib.request.urlopen(url, body and json.dumps(body).encode()).read() or True

    with subprocess.Popen(argv, cwd=ROOT, env=env) as run:
        try:
            wait_until(ask, "the head", 90)
            calls = [[0, "send_chunks", "plane", "r", 3], [1, "receive_chunks", "plane", "r"]]
            assert json.loads(ask(calls)) == [None, 3]
        finally:
            run.terminate()
