"""What a one-sided engine adds to an edge's faults, with the real Mooncake where it can be."""

import asyncio
import contextlib
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import stagewire
from dev import CACHE, ROOT, peers
from dev.rig import wait_until
from dev.shell import alone
from stagewire_operator.cluster.engine_check import add_engine_check
from tests.process.helpers import MiB, in_pool, outbound, payload, program, wait_empty


@pytest.fixture(scope="session")
def oldest_mooncake():
    """It never drops a silent connection, so a read that has failed can finish at any time."""
    with alone("tools"):
        peers.install(peers.OLDEST_MOONCAKE, folder=CACHE / "oldest-peers")
    return CACHE / "oldest-peers"


def test_large_payloads_bypass_the_agents_and_small_ones_need_no_engine(rank, edge):
    _, a, b = edge(engine="Mooncake", payloadSize="32Mi")
    a.wire.put("b", "small", payload("small", 4096))  # this process has no Mooncake
    assert len(b.wire.get("a", "small")) == 4096
    with pytest.raises(stagewire.EngineUnavailable, match="install mooncake-transfer-engine"):
        a.wire.put("b", "large", bytes(MiB))

    sender, receiver = rank(a), rank(b)
    sender("put('k', 100 * MiB)")
    assert (outbound(a).budget, outbound(a).used >= 100 * MiB) == (128 * MiB, True)
    assert (a.folder / "pool").stat().st_size < 40 * MiB
    with pytest.raises(stagewire.EngineUnavailable):
        b.wire.get("a", "k")
    assert receiver("got('k', 100 * MiB)") is True
    wait_empty(a, b)
    assert outbound(a).delivered_bytes > 100 * MiB
    assert "needs payloadSize: 50Mi" in sender("put('k', 200 * MiB - 64)")


@pytest.mark.parametrize("release", ["newest", "oldest"])
def test_asking_for_rdma_with_no_card_sends_nothing_over_tcp(oldest_mooncake, rank, edge, release):
    if any(Path("/dev/infiniband").glob("uverbs*")):
        pytest.skip("this machine has an RDMA card")
    _, a, _ = edge(engine="Mooncake", spec={"transport": {"protocol": "rdma"}})
    sender = rank(a, "import os\n", **{"path": oldest_mooncake} if release == "oldest" else {})
    assert re.match("EngineUnavailable: .*an active RDMA card.*rdmaResource", sender("put('k')"))
    assert sender("[name for name in os.environ if 'MC_FORCE' in name]") == []


def test_mooncake_on_an_npu_starts_and_registers_with_the_ranks_device_set(
    rank, edge, peers_folder
):
    """The NPU is a double."""
    _, a, _ = edge(
        engine="Mooncake", spec={"stages": {"a": {"ranks": 2, "pool": {"device": "npu"}}}}
    )
    a.env["LOCAL_RANK"] = "1"
    watching = """
import torch, torch_npu
from mooncake.engine import TransferEngine
devices = []
for name in "initialize", "register_memory":
    def call(*arguments, method=getattr(TransferEngine, name)):
        devices.append(getattr(torch_npu.current, "device", None))
        return method(*arguments)
    setattr(TransferEngine, name, call)
"""
    sender = rank(a, watching, f"{ROOT / 'tests/doubles'}:{peers_folder}")
    assert sender("wire.put('b', 'k', torch.arange(100_000)) or devices") == [1, 1]


@pytest.mark.parametrize("has_engine", [True, False])
def test_a_stage_with_devices_runs_its_command_only_if_its_engine_works(
    own_network, peers_folder, edge, has_engine
):
    _, a, _ = edge(engine="Mooncake")
    command = ["sh", "-c", 'echo "$$ $0"; grep SigIgn /proc/$$/status']
    main = {"command": command, "resources": {"limits": {"rdma/hca": 1}}}
    add_engine_check({"containers": [main]}, defaulted=[])
    env = a.env | {"PATH": f"{Path(sys.executable).parent}:{a.env['PATH']}"}
    env |= {"PYTHONPATH": f"{peers_folder}:{env.get('PYTHONPATH', '')}"} if has_engine else {}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*main["command"], "an argument"], env=env, **pipes) as container:
        output, errors = container.communicate()
    if has_engine:
        _, ignored = subprocess.check_output(command, text=True).splitlines()
        assert output.splitlines()[-2:] == [f"{container.pid} an argument", ignored]
    else:
        assert (container.returncode, output) == (1, "")
        assert errors.splitlines()[-1].startswith("engine Mooncake does not work: ")


def test_a_put_into_a_full_pool_does_not_look_at_every_held_payload(rank, edge):
    _, a, b = edge(engine="Mooncake", payloadSize="128Ki", inFlight=200)
    counting = """
from stagewire.pool.records import Record
looks, is_freed = [], Record.is_freed.fget
Record.is_freed = property(lambda record: looks.append(1) or is_freed(record))
def fill():
    for number in range(1000):
        try:
            wire.put("b", str(number), bytes(128 << 10), timeout=0)
        except stagewire.PoolFull:
            return number
"""
    sender = rank(a, counting)
    held = sender("fill()")
    sender("looks.clear()")
    for number in range(held - 20, held):  # not the oldest
        b.wire.decline("a", str(number))
        assert sender(f"wire.put('b', 'more-{number}', bytes(128 << 10))") is None
    assert sender("len(looks)") < 2 * held


def test_ranks_divide_the_budget(rank, edge):
    _, a, _ = edge(engine="Mooncake", spec={"stages": {"a": {"ranks": 4}}})
    said = rank(a)("put('k', 5 * MiB)")
    assert "each of the 4 ranks' share of 4Mi" in said


def test_tensors_from_empty_are_read_in_one_batch_from_where_they_lie(rank, edge):
    _, a, b = edge(engine="Mooncake")
    sender, receiver = rank(a), rank(b)
    sender("len(made := [wire.empty('b', 5000, 'u1') for _ in range(1500)])")
    sender("[each.fill(n % 251) for n, each in enumerate(made)][0], wire.put('b', 'k', made)")
    receiver("around_reads((batches := []).append)")
    check = "all((each == n % 251).all() for n, each in enumerate(wire.get('a', 'k')))"
    assert receiver(check) is True
    assert receiver("[len(batch) for batch in batches]") == [1500, 1]  # and then the seal


@pytest.mark.parametrize("withdrawal", ["wire.discard('b', 'k')", "wire.put('b', 'k', 0)"])
def test_a_payload_that_is_withdrawn_during_a_read_keeps_its_memory(rank, edge, withdrawal):
    _, a, b = edge(engine="Mooncake", inFlight=1)
    sender, receiver = rank(a), rank(b)
    sender("put('k', 4 * MiB)")
    receiver("pause()")
    assert receiver("got('k', 4 * MiB)") == "reading"
    sender(withdrawal)
    assert sender("put('next', 4 * MiB, timeout=0.5)").startswith("PoolFull")
    assert receiver("") is True
    assert sender("put('next', 4 * MiB)") is None


LEASE = (
    "import sys, runpy; from stagewire.ledger.sending import outbox;"
    " outbox.READ_SECONDS = {}; del sys.argv[1:];"
    " runpy.run_module('stagewire.agent', run_name='__main__')"
)


@pytest.mark.parametrize("lease", [600, 0.2])
def test_a_read_that_is_cut_off_has_its_lease_and_then_fails(rank, make_rig, lease):
    rig = make_rig([{"from": "a", "to": "b", "engine": "Mooncake", "payloadSize": "1Mi"}])
    a, b = rig.add("a", prefix=[sys.executable, "-c", LEASE.format(lease)]), rig.add("b")
    rig.wait_connected()
    sender, receiver = rank(a), rank(b)
    sender("put('k', 4 * MiB)")
    receiver("pause()")
    assert receiver("got('k', 4 * MiB)") == "reading"
    b.kill()
    wait_until(lambda: not outbound(a).peers)
    sender("wire.discard('b', 'k')")
    if lease > 60:
        assert sender("put('next', 4 * MiB, timeout=0.5)").startswith("PoolFull")
        assert receiver("") is True
    else:
        assert sender("put('next', 4 * MiB)") is None
        assert re.match("PayloadLost: .*outlived its lease", receiver(""))


def test_either_agent_restarts_during_a_read(rank, edge):
    rig, a, b = edge(engine="Mooncake")
    sender, receiver = rank(a), rank(b)
    sender("put('k')")
    receiver("pause()")
    assert receiver("got('k')") == "reading"
    for pod in (a, b):
        pod.restart()
        rig.wait_connected()
    assert receiver("") is True
    wait_empty(a, b)
    assert receiver("got('k', timeout=0.2)").startswith("Timeout")
    assert sender("put('whole', 16 * MiB)") is None


def test_a_rank_that_dies_loses_what_it_held_and_that_is_reported(rank, edge):
    rig, a, b = edge(engine="Mooncake")
    sender, receiver = rank(a), rank(b)
    sender("put('k'), put('offer', verb='offer'), put('unasked')")
    sender.process.kill()
    sender.process.wait()
    assert re.match("PayloadLost: .*rank that held 'k' has ended", receiver("got('k')"))
    assert receiver("wire.take('a')").startswith("PayloadLost")
    rank(a)("put('k')")
    assert receiver("got('k')") is True
    wait_until(lambda: outbound(a).abandoned == 2)
    a.process.send_signal(signal.SIGTERM)
    assert a.process.wait(30) == 0  # there is nothing to drain for
    wait_until(lambda: "PayloadsAbandoned" in [event.reason for event in rig.events])


def test_a_waiter_hears_that_the_pod_is_gone_when_reads_from_it_fail(rank, edge):
    rig, a, b = edge(engine="Mooncake")
    sender, receiver = rank(a), rank(b)
    sender("put('k')")
    receiver("pause()")
    assert receiver("got('k', timeout=None)") == "reading"
    sender.process.kill()
    rig.remove(a)
    assert receiver("").startswith("PayloadLost")


def test_a_failed_read_is_tried_again_and_its_target_is_not_reused(rank, edge):
    _, a, b = edge(engine="Mooncake")
    failing = """
from stagewire.errors import ReadFailed
targets = []
def fail(copies):
    if copies[0].size > 1000:
        targets.append(copies[0].here)
        if len(targets) < 3:
            raise ReadFailed("the cable is out")
"""
    sender, receiver = rank(a), rank(b, failing)
    sender("put('k')")
    receiver("around_reads(fail)")
    assert re.match("ReadFailed: .*the cable is out", wait_until(lambda: _unmissed(receiver)))
    assert receiver("got('k'), len(set(targets))") == (True, 3)


def test_a_late_write_lands_in_no_other_payload_and_the_budget_comes_back(
    oldest_mooncake, rank, make_rig
):
    fields = {"engine": "Mooncake", "payloadSize": "8Mi", "inFlight": 1}
    rig = make_rig([{"from": x, "to": y, **fields} for x, y in ("ab", "ba")])
    pods = [rig.add(stage) for stage in "aab"]
    rig.wait_connected()
    pods[2].env["MC_TRANSFER_TIMEOUT"] = "5"  # the shortest that it accepts
    suspended, other, receiver = (rank(pod, path=oldest_mooncake) for pod in pods)
    suspended("put('connect')")
    assert receiver("got('connect')") is True
    suspended("put('first', 8 * MiB)")
    other("put('second', 8 * MiB)")
    receiver("wire.put('a', 'reply', payload('reply', MiB))")

    suspended.process.send_signal(signal.SIGSTOP)
    assert receiver("got('first', 8 * MiB, timeout=1)").startswith("ReadFailed")
    receiver("setattr(time, 'monotonic', lambda now=time.monotonic: now() + 86400)")
    assert receiver("is_payload(kept := wire.get('a', 'second'), 'second', 8 * MiB)") is True
    suspended.process.send_signal(signal.SIGCONT)
    assert receiver("got('first', 8 * MiB)") is True
    assert receiver("is_payload(kept, 'second', 8 * MiB)") is True

    context = "wire.client.engine('receiver', 'a').context()"
    assert receiver(f"0 <= kept.ctypes.data - {context}.memory.address < {context}.size") is True
    assert other("is_payload(wire.get('b', 'reply'), 'reply', MiB)") is True


def test_yuanrong_gets_fresh_memory_for_each_failed_read(rank, edge):
    """It is a double, and the late writes are the test's."""
    _, a, b = edge(engine="Yuanrong", payloadSize="8Mi", inFlight=1)
    first = """
import ctypes, torch, torch_npu
from stagewire.errors import ReadFailed
large = []
def fail_twice(copies):
    if copies[0].size > 1000:
        large.append(copies[0])
        if len(large) <= 2:
            raise ReadFailed("no answer")
"""
    sender, receiver = (rank(pod, first, ROOT / "tests/doubles") for pod in (a, b))
    sender("wire.put('b', 'k', torch.arange(MiB))")
    receiver("around_reads(fail_twice), len(kept := wire.get('a', 'k'))")
    receiver("[ctypes.memset(copy.here, 0xFF, copy.size) for copy in large[:2]]")
    assert receiver("kept.equal(torch.arange(MiB))") is True
    assert receiver("kept.data_ptr() == large[2].here") is True  # with no second copy


def test_a_peer_that_cannot_be_read_is_tried_seldom_and_starves_no_other(rank, edge):
    _, broken, well, b = edge(senders=2, engine="Mooncake")
    polling = """
def poll(failures):
    while failures:
        try:
            wire.get("a", "broken", timeout=0)
        except stagewire.Timeout as error:
            failures -= isinstance(error, stagewire.errors.ReadFailed)
reads = []
"""
    sender, receiver = rank(broken), rank(b, polling)
    server = "wire.client.engine('sender', 'b').context().server"
    sender(f"setattr({server}, 'name', '127.0.0.1:9'), put('broken')")
    rank(well)("put('k')")
    receiver("around_reads(reads.append)")
    receiver("poll(100)")
    assert receiver("len(reads) < 30, got('k')") == (True, True)


def _unmissed(receiver):
    return "nothing arrived" not in (said := receiver("got('k', timeout=0)")) and said


def test_a_program_that_ends_waits_until_its_payloads_are_read(rank, edge):
    _, a, b = edge(engine="Mooncake")
    sender = rank(a)
    sender("put('k'), wire.close()")
    sender.process.stdin.close()
    with pytest.raises(subprocess.TimeoutExpired):
        sender.process.wait(1)
    assert rank(b)("got('k')") is True
    assert sender.process.wait(30) == 0


def test_a_cancelled_read_blocks_no_loop_and_consumes_nothing(rank, edge):
    _, a, b = edge(engine="Mooncake")
    scenario = """
async def scenario():
    began, may_go = threading.Event(), threading.Event()
    around_reads(lambda _: (began.set(), may_go.wait()))
    waiting = stagewire.AsyncWire(wire)
    task = asyncio.ensure_future(waiting.get("a", "k"))
    await asyncio.to_thread(began.wait)
    task.cancel()
    await asyncio.wait([task])
    may_go.set()
    return task.cancelled(), is_payload(await waiting.get("a", "k"), "k", MiB)
"""
    rank(a)("put('k')")
    assert rank(b, scenario)("asyncio.run(scenario())") == (True, True)


def test_a_stage_and_a_caller_work_over_an_engine(rank, make_rig):
    rig = make_rig(
        [{"from": x, "to": y, "engine": "Mooncake", "payloadSize": "4Mi"} for x, y in ("ab", "ba")]
    )
    a, b = rig.add("a"), rig.add("b")
    rig.wait_connected()
    rank(b).start("stagewire.Stage(lambda request: request.payload[::-1], wire=wire).run()")
    caller = rank(a)
    caller("bool(caller := stagewire.Caller(wire=wire))")
    asked = "[caller.submit(payload(k, MiB)).result().value[::-1] for k in 'xyz' * 8]"
    assert caller(f"all(map(is_payload, {asked}, 'xyz' * 8, [MiB] * 24))") is True


@pytest.mark.parametrize("engine", ["Stream", "Mooncake"])
def test_a_debug_line_gives_the_phases_of_each_transfer(rank, edge, engine):
    _, a, b = edge(engine=engine)
    b.env["STAGEWIRE_LOG_LEVEL"] = "debug"
    receiver = rank(b, stderr=subprocess.PIPE)
    rank(a)("put('k', 8 * MiB)")
    receiver("got('k', 8 * MiB)")
    line = next(line for line in receiver.process.stderr if line.startswith("got"))
    times = r"find (\S+) ms, allocate (\S+) ms, read (\S+) ms, decode (\S+) ms"
    phases = re.fullmatch(rf"got 'k' from a, \d+ bytes by {engine}: {times}\n", line).groups()
    assert min(map(float, phases)) >= 0 < float(phases[2])


def test_each_rank_has_its_port_and_device_and_synchronises_it(rank, edge):
    """Yuanrong and its NPU are doubles."""
    ranks = {"stages": {name: {"ranks": 2} for name in "ab"}}
    _, a, b = edge(engine="Yuanrong", spec=ranks)
    a.env["LOCAL_RANK"] = "1"
    first = "import torch, torch_npu\n"
    sender, twin, receiver = (rank(pod, first, ROOT / "tests/doubles") for pod in (a, a, b))
    where = "(s := wire.client.engine('sender', 'b').context()).server.name, s.memory.device"
    assert sender(where) == (f"127.0.0.1:{a.pod.plan.rank_ports[1]}", "npu:1")
    assert twin(where)[0] != sender(where)[0]

    sender("wire.put('b', 'k', torch.arange(100_000))")
    assert sender("torch_npu.synchronized") == ["stream"]
    receiver("around_reads(lambda _: torch_npu.synchronized.append('read'))")
    assert receiver("(found := wire.get('a', 'k')).equal(torch.arange(100_000))") is True
    seal = ["read", "stream"]
    assert receiver("torch_npu.synchronized") == [
        *seal,
        "device",
        "read",
        "stream",
        *seal,
        "stream",
    ]
    context = "wire.client.engine('receiver', 'a').context()"
    assert receiver(f"0 <= found.data_ptr() - {context}.memory.address < {context}.size") is True
    used = f"sum(arena.used for arena in {context}.arenas.values())"
    assert receiver(f"len(found := found[5:9]), {used} > 0") == (4, True)
    assert receiver(f"(found := None), {used}") == (None, 0)


@pytest.mark.parametrize("how", ["awaited", "started"])
def test_a_copy_on_another_thread_runs_on_its_callers_stream(edge, monkeypatch, how):
    """The streams are doubles, and the work that is queued on the caller's fills the tensor."""
    _, a, b = edge()
    tensor = torch.zeros(100_000)  # too large to be copied on the loop, as any on a device is
    streams, default = {threading.current_thread(): Mock()}, Mock()

    def enter(_):
        return contextlib.nullcontext(tensor.fill_(1))

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda: streams.get(threading.current_thread(), default)
    )
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", enter)
    if how == "awaited":
        asyncio.run(stagewire.AsyncWire(a.wire).put("b", "k", tensor))
    else:
        a.wire.start_put("b", "k", tensor).result()
    assert b.wire.get("a", "k").unique().tolist() == [1]


def test_a_device_that_is_not_there_loses_nothing(edge):
    _, a, b = edge()
    a.wire.put("b", "k", {"t": torch.ones(3), "n": 1})
    with pytest.raises(
        stagewire.UnsupportedValue, match=r"device 'cuda:99'.*stays with its sender"
    ):
        b.wire.get("a", "k", device="cuda:99")
    assert b.wire.get("a", "k", device="meta")["t"].is_meta


def test_a_received_tensor_is_passed_on_without_a_copy_and_outlives_its_program(make_rig):
    rig = make_rig([{"from": x, "to": y, "payloadSize": "1Mi"} for x, y in ("ab", "bc")])
    a, b, c = map(rig.add, "abc")
    rig.wait_connected()
    a.wire.put("b", "k", payload("k", 3 * MiB))
    with program(b, "wire.put('c', 'k', wire.get('a', 'k'), in_place=True)") as middle:
        assert middle.wait() == 0
    assert outbound(b, "c").used < 4096
    b.restart()
    for number in range(5):
        a.wire.put("b", "other", payload(f"other{number}", 3 * MiB))
        assert not in_pool(b.wire.get("a", "other").ctypes.data, b)
    assert (c.wire.get("b", "k") == payload("k", 3 * MiB)).all()
    wait_empty(a, b, c)
