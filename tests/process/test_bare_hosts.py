"""A connector with no pod: its sender drains before it ends, and it admits no other user."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dev.rig import wait_until
from stagewire.omni import StagewireConnector

SMALL_POOL = {"memory_pool_size": 1 << 20}
# It may still read root's files, as this Python is among them.
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
AS_NOBODY += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]

PRELUDE = """
import json, logging, multiprocessing, os, signal, sys, time
from stagewire.omni import StagewireConnector
logging.basicConfig(level="INFO", format="%(levelname)s %(message)s", stream=sys.stdout)
def send(size=10):
    connector = StagewireConnector(json.loads(sys.argv[1]))
    done, _, metadata = connector.put("0", "1", "k", {"text": b"x" * size})
    print("METADATA", json.dumps(metadata))
    return connector
fork = multiprocessing.get_context("fork")
"""
WAYS_TO_LEAVE = {
    "close": "send().close(); os._exit(0)",
    "exit": "connector = send()",
    "drop": "send(); import gc; gc.collect()",
    "in a child": "child = fork.Process(target=send); child.start(); child.join()",
    "with a child": "c = send(); fork.Process(target=signal.pause, daemon=True).start(); c.close()",
}


@pytest.fixture
def run(own_network, monkeypatch, tmp_path):
    """Starts a program that has `send`."""
    monkeypatch.delenv("STAGEWIRE_SOCKET", raising=False)
    with contextlib.ExitStack() as stack:

        def run(source, prefix=(), path=(), **config):
            argv = [*prefix, sys.executable, "-Bu", "-c", PRELUDE + source]
            env = os.environ | {"TMPDIR": str(tmp_path)}
            env["PYTHONPATH"] = os.pathsep.join([*map(str, path), env.get("PYTHONPATH", "")])
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([*argv, json.dumps(SMALL_POOL | config)], env=env, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield run


def line_with(process, text):
    return next(line for line in process.stdout if text in line)


def metadata_from(process):
    return json.loads(line_with(process, "METADATA").removeprefix("METADATA"))


def receive(metadata, seconds=30, **config):
    with StagewireConnector(SMALL_POOL | {"zmq_port": 0} | config) as connector:
        deadline = time.monotonic() + seconds
        found = connector.get_with_deadline("0", "1", "k", metadata, deadline=deadline)
        return found and found[0]["text"]


@pytest.mark.parametrize("way", WAYS_TO_LEAVE)
def test_a_sender_that_leaves_waits_for_a_late_receiver(run, way):
    sender = run(WAYS_TO_LEAVE[way], drain_timeout=600)
    metadata = metadata_from(sender)
    with pytest.raises(subprocess.TimeoutExpired):
        sender.wait(0.5)
    assert receive(metadata) == b"x" * 10
    assert sender.wait(30) == 0
    assert "ERROR" not in sender.stdout.read()


@pytest.mark.parametrize("way", WAYS_TO_LEAVE)
def test_a_sender_names_what_it_could_not_deliver(run, tmp_path, way):
    said, _ = run(WAYS_TO_LEAVE[way], drain_timeout=0.5).communicate(timeout=60)
    assert said.count("ERROR 1 payload was not delivered, and lost: 'k@0_1'") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ending", ["c.close(); os._exit(0)", "pass"], ids=["close", "exit"])
def test_a_sender_keeps_its_engine_until_it_has_been_read(run, peers_folder, ending):
    config = {"engine": "Mooncake", "host": "127.0.0.1", "token": "t", "path": [peers_folder]}
    sender = run(f"c = send(200_000); {ending}", drain_timeout=600, **config)
    source = f"""
with StagewireConnector(json.loads(sys.argv[1])) as connector:
    print("GOT", connector.get("0", "1", "k", {metadata_from(sender)})[0]["text"] == b"x" * 200_000)
"""
    assert line_with(run(source, zmq_port=0, **config), "GOT") == "GOT True\n"
    assert sender.wait(30) == 0
    assert "ERROR" not in sender.stdout.read()

    unread = run(f"c = send(200_000); {ending}", drain_timeout=0.2, **config)
    assert "1 payloads in this process's Mooncake pool" in unread.communicate(timeout=60)[0]


def test_a_killed_senders_agent_drains_alone(run):
    sender = run("c = send(); os.kill(os.getpid(), signal.SIGKILL)", drain_timeout=600)
    metadata = metadata_from(sender)
    assert sender.wait(30) == -signal.SIGKILL
    assert receive(metadata) == b"x" * 10
    listeners = Path("/proc/thread-self/net/tcp")
    wait_until(lambda: " 0A " not in listeners.read_text(), "the agent to end")


def test_with_no_program_left_to_hear_it_the_report_is_kept_in_a_file(run, tmp_path):
    run("c = send(); os._exit(0)", drain_timeout=0.2).wait(30)
    wait_until(lambda: any("'k@0_1'" in path.read_text() for path in tmp_path.iterdir()))


def test_a_running_sender_hears_of_a_payload_that_expires(run):
    sender = run("c = send(); input()", ttl=0.1)
    assert line_with(sender, "expired").startswith("WARNING 1 payloads")


def test_a_receiver_that_leaves_hands_back_what_it_only_polled_for(run):
    sender = run("c = send(); input()")
    metadata = metadata_from(sender)
    hint = {name: metadata[name] for name in ("source_host", "source_port")}
    with StagewireConnector(SMALL_POOL | {"zmq_port": 0}) as poller:
        assert poller.get("0", "1", "k", hint) is None
        wait_until(lambda: poller.health()["pool_used"], "the poll to claim it")
    assert receive(metadata) == b"x" * 10


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_with_no_token_only_the_same_user_gets_a_payload(run, host):
    metadata = metadata_from(run("c = send(); input()", host=host))
    source = f"""
with StagewireConnector(json.loads(sys.argv[1])) as connector:
    deadline = time.monotonic() + 2
    print("GOT", connector.get_with_deadline("0", "1", "k", {metadata}, deadline=deadline))
"""
    # With `insecure` the stranger makes no check of its own.
    stranger = run(source, AS_NOBODY, zmq_port=0, host=host, insecure=True)
    assert line_with(stranger, "GOT") == "GOT None\n"
    assert stranger.wait(30) == 0
    assert receive(metadata, host=host) == b"x" * 10


def test_with_no_token_no_payload_is_taken_from_another_user(run, caplog):
    stranger = run("c = send(); input()", AS_NOBODY, host="127.0.0.1", insecure=True)
    metadata = metadata_from(stranger)
    assert receive(metadata, seconds=2) is None
    assert "the peer is another user's; give both connectors the same `token`" in caplog.text
    assert receive(metadata, host="127.0.0.1", insecure=True) == b"x" * 10


def test_a_token_admits_another_user(run):
    sender = run("c = send(); input()", AS_NOBODY, host="127.0.0.1", token="t")
    assert receive(metadata_from(sender), host="127.0.0.1", token="t") == b"x" * 10


def test_a_connector_with_no_token_does_not_share_an_agent_that_admits_anyone(run):
    metadata = metadata_from(run("c = send(); input()", host="127.0.0.1", insecure=True, ttl=0))
    with StagewireConnector(SMALL_POOL) as private:
        assert private.zmq_port != metadata["source_port"]
