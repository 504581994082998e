"""The real Yuanrong, over doubles of the NPU: of torch-npu, and of CANN and its links."""

import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from dev import ROOT
from dev.rig import wait_until
from dev.shell import Unavailable
from stagewire.doctor.conformance import CHECKS
from tests.process.test_doctor import doctor

PRELUDE = """
import ctypes, torch, torch_npu
from concurrent.futures import ThreadPoolExecutor
from stagewire.engines import yuanrong
cann, background = ctypes.CDLL("libascendcl.so"), ThreadPoolExecutor().submit

def send(key):
    wire.put("b", key, torch.arange(100_000))

def received(key, timeout=30):
    return wire.get("a", key, timeout).equal(torch.arange(100_000))

def engine(role, stage):
    return wire.client.engine(role, stage).context().server
"""


@pytest.fixture(scope="session")
def cann_folder(tmp_path_factory):
    if not shutil.which("cc"):
        raise Unavailable("it needs a C compiler; install gcc")
    folder, doubles = tmp_path_factory.mktemp("cann"), ROOT / "tests/doubles"
    build = ["cc", "-shared", "-fPIC", "-o", folder / "libascendcl.so", doubles / "cann.c"]
    subprocess.run(build, check=True)
    (folder / "torch_npu.py").symlink_to(doubles / "torch_npu.py")
    return folder


@pytest.fixture
def path(cann_folder, peers_folder, own_network, monkeypatch):
    """For PYTHONPATH. Ask for it before a rig, whose pods inherit the environment."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(cann_folder), prepend=":")
    monkeypatch.setenv("TRANSFER_ENGINE_P2P_SO_PATH", str(cann_folder / "libascendcl.so"))
    return f"{cann_folder}:{peers_folder}"


def test_it_conforms(path):
    status, said = doctor("--engine", "Yuanrong", path=path)
    assert (status, said.count("\nok ")) == (0, len(CHECKS) + 1), said


def test_a_rank_uses_its_own_npu_on_every_thread_and_changes_no_threads_device(path, rank, edge):
    _, a, b = edge(engine="Yuanrong", spec={"stages": {name: {"ranks": 2} for name in "ab"}})
    a.env["LOCAL_RANK"] = b.env["LOCAL_RANK"] = "1"
    sender, receiver = (rank(pod, PRELUDE, path) for pod in (a, b))
    sender("[send(key) for key in ('blocking', 'threaded', 'started')]")
    receiver("torch_npu.npu.set_device(0)")
    assert receiver("received('blocking', timeout=0.5)") is True
    assert receiver("cann.current_device()") == 0
    assert receiver("background(received, 'threaded').result()") is True
    assert receiver("wire.start_get('a', 'started').result().equal(torch.arange(100_000))") is True


def test_a_silent_peer_stops_no_other_thread_and_no_read_from_another_peer(path, rank, edge):
    _, *pods = edge(senders=2, engine="Yuanrong")
    silent, other, receiver = (rank(pod, PRELUDE, path) for pod in pods)
    other("send('connect')")
    assert receiver("received('connect')") is True
    silent("send('held')")
    other("send('other')")
    address = silent("engine('sender', 'b').name")

    silent.process.send_signal(signal.SIGSTOP)
    receiver("setattr(yuanrong, 'READ_SECONDS', 3600), bool(held := background(received, 'held'))")
    wait_until(lambda: connections_to(address), "the read to begin")
    assert receiver("received('other')") is True
    assert receiver("held.done()") is False
    silent.process.send_signal(signal.SIGCONT)
    assert receiver("held.result()") is True


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_read_from_a_silent_peer_ends_and_costs_no_payload(path, rank, edge, is_linked):
    """While it waits, Yuanrong can make no link to another peer."""
    _, *pods = edge(senders=2, engine="Yuanrong")
    silent, other, receiver = (rank(pod, PRELUDE, path) for pod in pods)
    if is_linked:
        silent("send('connect')")
        assert receiver("received('connect')") is True
    silent("send('held')")
    other("send('other')")

    silent.process.send_signal(signal.SIGSTOP)
    receiver("setattr(yuanrong, 'READ_SECONDS', 0.5)")
    said = wait_until(lambda: "ReadFailed" in (found := receiver("received('held', 0)")) and found)
    assert "no answer in 0.5s" in said
    receiver("setattr(yuanrong, 'READ_SECONDS', 30)")
    assert receiver("received('other')") is True
    silent.process.send_signal(signal.SIGCONT)
    assert receiver("received('held')") is True


def test_a_read_that_cannot_even_connect_is_ended_too(path, rank, edge):
    _, a, b = edge(engine="Yuanrong")
    sender, receiver = (rank(pod, PRELUDE, path) for pod in (a, b))
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),  # the kernel now drops every other attempt
    ):
        address = f"127.0.0.1:{full.getsockname()[1]}"
        sender(f"setattr(engine('sender', 'b'), 'name', '{address}'), send('k')")
        receiver("setattr(yuanrong, 'READ_SECONDS', 0.5)")
        wait_until(lambda: "no answer" in receiver("received('k', 0)"))
        wait_until(lambda: receiver("'stagewire-npu' not in str(threading.enumerate())"))
        assert connections_to(address) == 1


def test_a_program_ends_while_a_read_waits_for_a_silent_peer(path, rank, edge):
    _, a, b = edge(engine="Yuanrong")
    sender, receiver = (rank(pod, PRELUDE, path) for pod in (a, b))
    sender("send('k')")
    address = sender("engine('sender', 'b').name")
    sender.process.send_signal(signal.SIGSTOP)
    receiver("setattr(yuanrong, 'READ_SECONDS', 3600), bool(t := wire.start_get('a', 'k'))")
    wait_until(lambda: connections_to(address), "the read to begin")
    receiver("wire.client.stop_engines()")
    receiver.process.stdin.close()
    assert receiver.process.wait(60) == 0


def test_an_ipv6_address_is_refused_by_name_and_a_host_name_is_resolved(path, rank, edge):
    _, a, _ = edge(engine="Yuanrong")
    start = """
from stagewire.engines.one_sided import EngineConfig
pool = ctypes.create_string_buffer(4096)
def start(host):
    return yuanrong.start(EngineConfig(host, 21000, "", "npu:0", "", ctypes.addressof(pool), 4096))
"""
    program = rank(a, PRELUDE + start, path)
    assert program("start('::1')").startswith("EngineUnavailable: Yuanrong works only over IPv4")
    assert program("start('localhost').name") == "127.0.0.1:21000"


def test_its_cpp_class_gives_the_results_that_its_binding_does(path, rank, edge):
    _, a, _ = edge(engine="Yuanrong")
    calls = """
from yr.datasystem import TransferEngine
def results(engine):
    found = [
        engine.batch_transfer_sync_read("127.0.0.1:1", [1], [2], [3]),
        engine.initialize("127.0.0.1:21000", "ascend", "cpu"),
        engine.initialize("192.0.2.1:21000", "ascend", "npu:0"),
        engine.initialize("127.0.0.1:21000", "ascend", "npu:0"),
        engine.register_memory(1 << 40, 1 << 33),
        engine.register_memory((1 << 40) + (1 << 32), 1),
        engine.batch_transfer_sync_read("127.0.0.1:1", [1, 2], [2], [3]),
        engine.finalize(),
    ]
    return [(each.is_error(), each.to_string().partition(", file=")[0]) for each in found]
"""
    program = rank(a, PRELUDE + calls, path)
    assert program("yuanrong.load() is TransferEngine") is False
    assert program("results(yuanrong.load()())") == program("results(TransferEngine())")


def connections_to(address):
    """How many this network namespace has, open or opening, to a port of loopback."""
    remote = f"0100007F:{int(address.rpartition(':')[2]):04X}"
    rows = map(str.split, Path("/proc/thread-self/net/tcp").read_text().splitlines())
    return sum(row[2] == remote and row[3] in ("01", "02") for row in rows)
