"""A real head and two workers in a row, under `stagewire run`."""

import contextlib
import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest

import stagewire
from dev import ROOT, vllm_cpu
from dev.rig import wait_until
from dev.shell import alone
from stagewire.addresses import free_port
from stagewire.protocol.omni import SERVING_PREFIX, STOPPING_FILE
from tests.specs import manifest, stage

TOY = ROOT / "tests/omni/toy"


class Run:
    def __init__(self, port, folder):
        self.url, self.folder, self.log = f"http://127.0.0.1:{port}/v1", folder, folder / "log"
        self.processes = {}  # by stage

    def socket(self, stage):
        return Path(self.processes[stage][0].environ()["STAGEWIRE_SOCKET"])

    def ask(self, count=1, tokens=16):
        argv = [vllm_cpu.PYTHON, TOY / "toy_client.py", self.url, str(count), str(tokens)]
        return subprocess.check_output(argv, env=vllm_cpu.environment(), text=True).splitlines()


@pytest.fixture
def run(own_network, tmp_path):
    vllm_cpu.install()
    template, port = {"spec": {"containers": [{"name": "main"}]}}, free_port("127.0.0.1")
    stages, found = [stage(name, template=template) for name in "abc"], Run(port, tmp_path)
    stages[0]["ports"] = [{"name": "http", "port": port}]
    (model,) = Path(vllm_cpu.ENVIRONMENT["HF_HUB_CACHE"]).glob("*SmolLM2*/snapshots/*")
    omni = {"model": str(model), "baseConfig": str(TOY / "relayed.yaml")}
    omni |= {"args": ["--served-model-name", vllm_cpu.MODEL]}
    edges = [{"from": x, "to": y, "payloadSize": "1Mi"} for x, y in ("ab", "bc")]
    (tmp_path / "p.json").write_text(json.dumps(manifest(stages, edges, vllmOmni=omni)))
    argv = [Path(sys.executable).with_name("stagewire"), "run", tmp_path / "p.json"]
    env = vllm_cpu.environment() | {"PYTHONPATH": str(TOY), "TOY_HOLDS": str(tmp_path)}
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # it starts sooner

    def is_healthy():
        assert runner.poll() is None
        assert "exited with" not in found.log.read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{found.url[:-3]}/health"):
            return True

    with (
        alone("vllm-servers"),
        found.log.open("w") as output,
        subprocess.Popen(argv, env=env, stdout=output, stderr=output) as runner,
    ):
        try:
            wait_until(is_healthy, "the head", 900, 1)
            for process in psutil.Process(runner.pid).children(recursive=True):
                if "serve" in process.cmdline():  # its children write over their environment
                    name = process.environ()["STAGEWIRE_STAGE"]
                    found.processes[name] = [process, *process.children(recursive=True)]
            yield found
        finally:
            runner.terminate()
            print(found.log.read_text()[-20_000:])


@pytest.mark.timeout(900)
def test_an_abort_frees_its_chunks_and_a_middle_worker_stops_with_no_loss(run, background):
    assert run.ask() == ["ok"]
    with stagewire.connect(socket=run.socket("a")) as wire:
        hang_up(run, lambda: wire.figures().outbound["b"])
    with stagewire.connect(socket=run.socket("b")) as wire:
        stop_the_middle_worker(run, lambda: wire.figures().outbound["c"], background)


def hang_up(run, sent):
    body = {"model": vllm_cpu.MODEL, "modalities": ["text", "audio"], "stream": True}
    body |= {"messages": [{"role": "user", "content": "Tell a story."}]}
    headers = {"Content-Type": "application/json"}
    ask = urllib.request.Request(f"{run.url}/chat/completions", json.dumps(body).encode(), headers)
    with contextlib.ExitStack() as stack:
        for process in run.processes["b"]:
            process.suspend()
            stack.callback(process.resume)
        with urllib.request.urlopen(ask):
            wait_until(lambda: sent().backlog >= 4, "the first stage's chunks", 120)
        wait_until(lambda: not sent().backlog, "them to be freed")
    assert run.ask() == ["ok"]
    assert (sent().expired, sent().refused) == (0, 0)


def stop_the_middle_worker(run, sent, background):
    """With one request that the last stage works on, and one whose chunk it has yet to take."""
    plugin, before = run.socket("b").with_name("plugin"), sent().delivered
    for tokens in "32":
        (run.folder / tokens).touch()
    first = background(run.ask, tokens=3)
    wait_until(lambda: sent().delivered > before, "the last stage to take the first", 120)
    second = background(run.ask, tokens=2)
    wait_until(lambda: sent().backlog, "the second to be sent", 120)

    (plugin / STOPPING_FILE).touch()  # as its pod's preStop hook does
    wait_until(lambda: "A worker of stage 1 is stopping" in run.log.read_text(), "the head to hear")
    assert "HTTPError 500" in run.ask()[0]  # after 10 s, in which an idle worker would have gone
    assert any(plugin.glob(f"{SERVING_PREFIX}*"))

    (run.folder / "3").unlink()
    assert first.result() == ["ok"]
    wait_until(lambda: "detached replica stage=1" in run.log.read_text(), "it to go", 120)
    (run.folder / "2").unlink()
    assert second.result() == ["ok"]
