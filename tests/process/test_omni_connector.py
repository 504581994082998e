"""The connector's contract, in a pod and on a bare host, with no vLLM."""

import contextlib
import dataclasses
import enum
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from importlib.metadata import entry_points
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image

import stagewire
from dev.rig import wait_until
from stagewire.omni import StagewireConnector, register, settings
from stagewire.omni.keys import token_of
from stagewire.omni.reporter import Reporter
from stagewire.protocol.local import AskRequest
from stagewire.standalone import running_agents
from tests.process.helpers import MiB, outbound, wait_empty


@pytest.fixture
def make(own_network, monkeypatch):
    monkeypatch.delenv("STAGEWIRE_SOCKET", raising=False)
    with contextlib.ExitStack() as stack:

        def make(pod=None, **config):
            with monkeypatch.context() as patch:
                if pod:
                    patch.setenv("STAGEWIRE_SOCKET", str(pod.socket))
                usual = {"memory_pool_size": 8 * MiB, "put_timeout": 0.3, "drain_timeout": 0}
                return stack.enter_context(StagewireConnector(usual | config))

        yield make
    assert running_agents() == []


@pytest.fixture(params=["pod", "host"])
def pair(request, make, edge):
    if request.param == "pod":
        _, a, b = edge(payloadSize="2Mi")
        return make(a, role="sender"), make(b, role="receiver")
    sender = make(host="127.0.0.2", zmq_port="auto")
    known = {"sender_host": "127.0.0.2", "sender_zmq_port": sender.zmq_port}
    return sender, make(role="receiver", zmq_port=None, **known)


def through(pair, value):
    done, size, metadata = pair[0].put(from_stage="0", to_stage="1", put_key="k", data=value)
    found, same = pair[1].get(from_stage="0", to_stage="1", get_key="k", metadata=metadata)
    assert (done, same, metadata["data_size"]) == (True, size, size)
    assert msgspec.json.decode(msgspec.json.encode(metadata)) == metadata
    return found


class Meta(msgspec.Struct, omit_defaults=True):
    step: int
    done: bool = False
    hidden: torch.Tensor | None = None
    tags: list = []


@dataclasses.dataclass
class Plain:
    span: slice
    mode: enum.Enum


def test_values_have_the_meaning_that_upstreams_serializer_gives_them(pair):
    hidden = torch.randn(300, 512).bfloat16().t()
    image = Image.effect_noise((40, 30), 50).convert("P", palette=Image.Palette.ADAPTIVE)
    mode = enum.Enum("Mode", {"FAST": "fast"}).FAST
    value = {"metas": (Meta(1), Meta(2, True, hidden)), "image": image, 7: np.arange(3)}
    found = through(pair, value | {"plain": Plain(slice(1, 5), mode), "ids": {3}})
    assert torch.equal(found["metas"][1].pop("hidden"), hidden)
    assert (found.pop("image"), found.pop(7).tolist()) == (image, [0, 1, 2])
    assert found == {
        "metas": [{"step": 1}, {"step": 2, "done": True}],
        "plain": {"span": [1, 5, None], "mode": "fast"},
        "ids": [3],
    }
    assert pair[1].get("0", "1", "k") is None


def test_a_tensor_or_bytes_comes_back_as_a_buffer(pair):
    for sent in (torch.randn(700, 300).t(), torch.tensor(1.5), torch.empty(0, 3)):
        with through(pair, sent) as buffer:
            assert (buffer.tensor.dtype, buffer.tensor.shape) == (torch.uint8, (sent.nbytes,))
            kept = buffer.as_tensor(sent.dtype, sent.shape)
            with pytest.raises(ValueError, match="is not the buffer's"):
                buffer.as_tensor(torch.uint8, (5,))
        assert torch.equal(kept, sent)
    for sent in (b"", b"abc", os.urandom(MiB), memoryview(b"strided")[::2]):
        assert through(pair, sent).to_bytes() == sent


def test_a_middle_stage_puts_a_buffer_back_without_a_copy(make, make_rig):
    rig = make_rig([{"from": x, "to": y} for x, y in ("ab", "bc")], stages={"c": {"id": 9}})
    pods = [rig.add(name) for name in "abc"]
    rig.wait_connected()
    first, middle, last = (make(pod, role="receiver") for pod in pods)
    with through((first, middle), sent := os.urandom(4 * MiB)) as buffer:
        _, _, metadata = middle.put("1", "9", "k", buffer)
    assert outbound(pods[1], "c").used < 4096
    assert (last.get("1", "9", "k", metadata)[0].to_bytes(), last.stage_id) == (sent, 9)
    assert middle.put("1", "2", "k", 1) == (False, 0, None)


def test_polls_deadlines_and_wakeups(pair, background):
    sender, receiver = pair
    assert receiver.get_with_deadline("0", "1", "k", deadline=time.monotonic() + 0.05) is None
    generation = receiver.get_wakeup_generation()
    assert receiver.get("0", "1", "k") is None
    assert not receiver.wait_for_change(generation, timeout=0.05)
    waiting = background(receiver.wait_for_change, generation, timeout=0.9)
    sender.put("0", "1", "k", {"x": torch.ones(MiB)})
    assert waiting.result()
    assert receiver.get_wakeup_generation() != generation
    receiver.abandon_get("k")
    receiver.reap_consumed()
    hint = {"source_host": sender.host, "source_port": sender.zmq_port}
    assert wait_until(lambda: receiver.get("0", "1", "k", hint))[0]["x"].sum() == MiB
    health = receiver.health()
    assert [health[name] for name in ("status", "gets", "timeouts", "errors")] == [
        "healthy",
        1,
        1,
        0,
    ]


@pytest.mark.parametrize("key", ["omni_0_to_1_kv_cache_r", "r_0_0_1_0"])
def test_a_poll_for_a_kv_cache_needs_no_second_try(pair, key, monkeypatch):
    sender, receiver = pair
    assert (receiver.get("0", "1", key), receiver.health()["timeouts"]) == (None, 0)
    monkeypatch.setattr("stagewire.omni.connector._KV_POLL_SECONDS", 60)
    sender.put("0", "1", other := key.replace("r", "s"), bytes(MiB))
    assert receiver.get("0", "1", other)[1] == MiB


def test_cleanup_withdraws_and_a_failed_put_stops_nothing(pair):
    sender, receiver = pair
    with pytest.raises(ValueError, match="both"):
        sender.cleanup("k", "0")
    assert sender.put("0", "1", "k", object()) == (False, 0, None)
    for stages in ((), ("0", "1")):
        assert sender.put("0", "1", "k", bytes(7 * MiB))[0]
        assert sender.put("0", "1", "more", bytes(7 * MiB)) == (False, 0, None)
        sender.cleanup("k", *stages)
    assert receiver.get_with_deadline("0", "1", "k", deadline=time.monotonic() + 0.1) is None
    assert through(pair, "well") == "well"
    assert (sender.health()["errors"], sender.health()["timeouts"]) == (3, 2)


def test_close_unblocks_a_put_and_ends_the_instance(make, background):
    sender = make(put_timeout=100)
    sender.put("0", "1", "k", bytes(7 * MiB))
    blocked = background(sender.put, "0", "1", "more", bytes(7 * MiB))
    wait_until(lambda: sender._route.wire.figures().outbound["~peers"].waiting)
    background(sender.close).result(5)
    assert blocked.result(5) == (False, 0, None)
    sender.close()
    StagewireConnector.__new__(StagewireConnector).close()
    for call in (lambda: sender.put("0", "1", "k", 1), lambda: sender.get("0", "1", "k")):
        with pytest.raises(RuntimeError, match="closed"):
            call()
    assert sender.health()["status"] == "unhealthy"


def test_instances_of_one_config_share_a_port_and_outlive_each_other(make):
    first, second, receiver = (make(zmq_port=21000, stage_id=n, own="kept") for n in range(3))
    assert {each.get_connection_info()["zmq_port"] for each in (first, second)} == {21000}
    assert (bool(first), second.stage_id, second.config["own"]) == (True, 1, "kept")
    first.put("0", "2", "k", "first"), second.put("1", "2", "k", "second")
    first.close()
    found = [wait_until(lambda s=s: receiver.get(s, "2", "k"))[0] for s in "01"]
    assert found == ["first", "second"]


def test_senders_add_up_whatever_they_are_called(make):
    senders = [make(host=host, zmq_port=0) for host in ("127.0.0.1", "127.0.0.2")]
    receiver = make(role="receiver", zmq_port=0)
    receiver.update_sender_info("localhost", senders[0].zmq_port)
    for number, sender in enumerate(senders):
        receiver.update_sender_info(sender.host, sender.zmq_port)
        sender.put("0", "1", f"k{number}", number + 1)
    assert [wait_until(lambda n=n: receiver.get("0", "1", f"k{n}"))[0] for n in (0, 1)] == [1, 2]
    assert receiver.get_with_deadline("0", "1", "k0", deadline=time.monotonic() + 0.1) is None


def test_a_port_that_is_anothers_is_left_to_them(make, caplog):
    with socket.create_server(("127.0.0.1", 21000)):
        sender = make(zmq_port=21000)
    assert (sender.zmq_port != 21000, "port 21000 cannot be had" in caplog.text) == (True, True)
    assert through((sender, make(zmq_port=0)), 5) == 5


def test_beyond_loopback_it_needs_a_token_which_must_match(make):
    subprocess.run(["ip", "address", "add", "10.9.9.9/32", "dev", "lo"], check=True)
    with pytest.raises(ValueError, match="the same `token`, or set `insecure: true`"):
        make(host="10.9.9.9")
    shy = make(host="auto", zmq_port=0)
    assert shy.host == "127.0.0.1"
    with pytest.raises(ValueError, match="another machine"):
        shy.update_sender_info("10.9.9.10", 1)

    sender, wrong, right = (make(host="10.9.9.9", zmq_port=0, token=t) for t in "aba")
    _, _, metadata = sender.put("0", "1", "k", 1)
    soon = time.monotonic() + 0.5
    assert wrong.get_with_deadline("0", "1", "k", metadata, deadline=soon) is None
    assert right.get("0", "1", "k", metadata)[0] == 1
    assert make(host="10.9.9.9", zmq_port=0, insecure=True).host == "10.9.9.9"


def test_auto_is_the_address_on_the_default_route(make):
    for command in (
        *("link add one type veth peer name two", "link set one up", "link set two up"),
        *("address add 10.1.0.1/24 dev one", "address add 10.2.0.1/24 dev two"),
        "route add default via 10.2.0.9",
    ):
        subprocess.run(["ip", *command.split()], check=True)
    sender = make(host="auto", token="t")
    assert (sender.host, through((sender, make(zmq_port=0, token="t")), 1)) == ("10.2.0.1", 1)


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_an_ipv6_address_may_have_brackets(make, host):
    sender = make(host=host, zmq_port=0)
    configured = make(zmq_port=0, sender_host=host, sender_zmq_port=sender.zmq_port)
    (told := make(zmq_port=0)).update_sender_info(host, sender.zmq_port)
    for receiver in (configured, told):
        sender.put("0", "1", "k", 7)
        assert wait_until(lambda r=receiver: r.get("0", "1", "k"))[0] == 7


class Head:
    """Reports requests as the plug-in does in vLLM-Omni's head."""

    def __init__(self, *live):
        self._live, self._ended, self._lock = set(live), [], threading.Lock()
        self.reporter = Reporter(self._collect)

    def end(self, request):
        with self._lock:
            self._live.discard(request)
            self._ended.append(request)

    def _collect(self):
        with self._lock:
            ended, self._ended = self._ended, []
            return list(self._live), ended


@pytest.fixture
def start_head(own_network, monkeypatch):
    with contextlib.ExitStack() as stack:

        def start(*live, pod=None):
            if pod:
                monkeypatch.setenv("STAGEWIRE_SOCKET", str(pod.socket))
            stack.callback((head := Head(*live)).reporter.stop)
            return head

        yield start


def figures(connector):
    (found,) = connector._route.wire.figures().outbound.values()
    return found


def state_at(connector, request):
    return connector._route.wire.client.call(AskRequest(token_of(request)), 30).state


def test_an_ended_request_is_freed_at_every_replica_however_far(make, make_rig, start_head):
    rig = make_rig([{"from": x, "to": y} for x, y in ("ab", "bc", "cd")])
    a, _, *holders, d = (rig.add(name) for name in "abccd")
    rig.wait_connected()
    senders, receiver = [make(pod) for pod in holders], make(d)
    head = start_head("gone", "kept", pod=a)
    keys = "{}_2_0", "{}_2_10", "{}_2_0_1_0", "omni_2_to_3_kv_cache_{}"
    for sender, key in zip(senders * 2, keys, strict=True):
        for request in ("gone", "kept"):
            assert sender.put("2", "3", key.format(request), bytes(MiB))[0]
    head.end("gone")
    wait_until(lambda: [figures(each).backlog for each in senders] == [2, 2])
    for size in (1, MiB):  # a put that comes late succeeds, and holds nothing
        assert senders[0].put("2", "3", "gone_2_11", bytes(size))[0]
    for key in keys:
        assert receiver.get("2", "3", key.format("kept"), {"data_size": MiB})[1] == MiB
    wait_empty(*holders)
    assert [figures(each).expired for each in senders] == [0, 0]


@pytest.fixture(params=["{}_0_0", "{}"], ids=["chunk", "output"])
def key(request):
    return request.param.format


@pytest.fixture
def blocked(key, make, start_head, background, monkeypatch):
    """On a bare host, a put behind a payload that fills the edge. Both requests are live."""
    monkeypatch.setattr(settings, "PUT_SECONDS", 0.2)
    connector, head = make(put_timeout=None, ttl=3), start_head("first", "second")
    wait_until(lambda: state_at(connector, "second") == "live")
    assert connector.put("0", "1", key("first"), bytes(5 * MiB))[0]
    put = background(connector.put, "0", "1", key("second"), bytes(5 * MiB))
    wait_until(lambda: figures(connector).waiting)
    return connector, head, put


def test_behind_a_slow_stage_no_put_fails_and_nothing_expires(blocked, key):
    connector, _, put = blocked
    assert connector.put("0", "1", "second_0_1", bytes(9 * MiB)) == (False, 0, None)  # too large
    wait_until(lambda: figures(connector).oldest_age >= 5, "the ttl to pass")
    for request in ("first", "second"):
        assert connector.get("0", "1", key(request), {"data_size": MiB})[1] == 5 * MiB
    assert put.result()[0]


@pytest.mark.parametrize(("ended", "left"), [("first", "second"), ("second", "first")])
def test_an_abort_ends_a_wait_for_room(blocked, key, ended, left):
    connector, head, put = blocked
    head.end(ended)
    assert put.result(30)[0]
    assert connector.get("0", "1", key(left), {"data_size": MiB})[1] == 5 * MiB
    wait_until(lambda: not figures(connector).backlog)
    assert figures(connector).expired == 0


def test_a_heads_requests_end_with_it(blocked):
    connector, head, put = blocked
    head.reporter.stop()
    assert put.result(30)[0]
    wait_until(lambda: not figures(connector).backlog)
    assert figures(connector).expired == 0


@pytest.fixture
def streaming(make, start_head):
    """A connector with a small edge, and a head for which the requests a, b and c are live."""
    connector, head = make(put_timeout=None, memory_pool_size=MiB), start_head(*"abc")
    wait_until(lambda: state_at(connector, "c") == "live")
    return connector, head


@pytest.mark.parametrize(("count", "size"), [(20, 25_000), (200, 1000), (2500, 1)])
def test_chunks_of_requests_that_wait_hold_up_none_that_the_next_stage_runs(streaming, count, size):
    connector, _ = streaming
    reused = np.empty(size, np.int32)
    for number in range(count):
        for request in "abc":
            reused[:] = number + ord(request)
            assert connector.put("0", "1", f"{request}_0_{number}", {"x": reused})[0]
    wait_until(lambda: figures(connector).waiting == 3)
    for request in "cab":
        for number in range(count):
            found, _ = connector.get("0", "1", f"{request}_0_{number}", {"data_size": 1})
            assert (found["x"] == number + ord(request)).all()
    wait_until(lambda: not figures(connector).backlog)
    assert (figures(connector).refused, connector.health()["errors"]) == (0, 0)


def test_the_last_new_request_may_be_read_first_where_senders_announce_keys(make, edge, start_head):
    _, a, *_, b = edge(senders=4, payloadSize="1Mi")
    sender, receiver, requests = make(a, put_timeout=None), make(b), "abcdefgh"
    start_head(*requests, pod=a)
    for number, request in itertools.product(range(2), requests):
        assert sender.put("0", "1", f"{request}_0_{number}", request.encode() * 900_000)[0]
    for request, number in itertools.product(reversed(requests), range(2)):
        found, _ = receiver.get("0", "1", f"{request}_0_{number}", {"data_size": 200 * MiB})
        assert found.to_bytes() == request.encode() * 900_000
    wait_empty(a)


def test_kept_chunks_outlast_an_agent_that_is_down(make, edge, start_head, monkeypatch):
    monkeypatch.setattr(settings, "PUT_SECONDS", 0.2)
    _, a, b = edge(payloadSize="1Mi")
    sender, receiver, failures = make(a, put_timeout=None), make(b), []
    start_head("r", pod=a)
    for number in range(6):
        assert sender.put("0", "1", f"r_0_{number}", bytes([number]) * MiB)[0]
    put = sender._sender._put

    async def noting_failures(*arguments):
        try:
            return await put(*arguments)
        except stagewire.StagewireError as error:
            failures.append(error)
            raise

    monkeypatch.setattr(sender._sender, "_put", noting_failures)
    assert receiver.get("0", "1", "r_0_0", {"data_size": MiB})
    wait_until(lambda: outbound(a).waiting and outbound(a).backlog)
    a.kill()
    wait_until(lambda: failures)
    a.start()
    for number in range(1, 6):
        found, _ = receiver.get("0", "1", f"r_0_{number}", {"data_size": 200 * MiB})
        assert found.to_bytes() == bytes([number]) * MiB


def test_chunks_that_wait_for_room_are_dropped_by_an_abort_or_a_cleanup(streaming, caplog):
    connector, head = streaming
    for name in [f"{request}_0_{number}" for request in "ab" for number in range(4)]:
        assert connector.put("0", "1", name, bytes(MiB // 3))[0]
    head.end("a")
    connector.cleanup("b_0_2")
    for name in ("b_0_0", "b_0_1", "b_0_3"):
        assert connector.get("0", "1", name, {"data_size": 1})
    wait_until(lambda: not (figures(connector).backlog or figures(connector).waiting))
    connector.close()
    assert not caplog.records


def test_closing_names_the_chunks_that_found_no_room(streaming, caplog):
    connector, _ = streaming
    for number in range(3):
        assert connector.put("0", "1", f"a_0_{number}", bytes(MiB // 3))[0]
    connector.close()
    assert "stopping with 2 chunks unsent, such as 'a_0_1@0_1'" in caplog.text


def test_an_agent_that_starts_later_hears_of_earlier_ends(make, start_head):
    first, head = make(zmq_port=0), start_head()
    head.end("early")
    wait_until(lambda: state_at(first, "early") == "ended")
    later = make(zmq_port=0)
    wait_until(lambda: state_at(later, "early") == "ended")


def test_a_put_timeout_that_is_set_holds_for_a_live_request_too(make, start_head):
    connector = make(put_timeout=0.2)
    start_head("r")
    wait_until(lambda: state_at(connector, "r") == "live")
    assert [connector.put("0", "1", f"r_0_{n}", bytes(5 * MiB))[0] for n in (0, 1)] == [True, False]


def test_old_metadata_never_gives_a_later_payloads_bytes(make):
    connector = make(ttl=0.2)
    _, _, old = connector.put("0", "1", "A", b"A" * (7 * MiB))
    wait_until(lambda: not connector.health()["pool_used"], "it to expire")
    assert connector.put("0", "1", "B", b"B" * (7 * MiB))[0]
    assert connector.get_with_deadline("0", "1", "A", old, deadline=time.monotonic() + 0.3) is None


def test_an_agent_that_dies_is_started_again_with_its_payloads(make, own_processes):
    connector = make()
    _, _, metadata = connector.put("0", "1", "k", "kept")
    (agent,) = own_processes()
    agent.kill()
    assert connector.get("0", "1", "k", metadata | {"data_size": 10**9})[0] == "kept"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"role": "both"}, "role is 'both'"),
        ({"zmq_port": "${NO_SUCH_PORT}"}, "zmq_port refers to the environment variable NO_SUCH"),
        ({"rpc_port": 70000}, "rpc_port is 70000"),
        ({"memory_pool_size": "1GB"}, "memory_pool_size is '1GB'"),
        ({"memory_pool_device": "tpu"}, "memory_pool_device is 'tpu'"),
        ({"token": "$NO_SUCH_TOKEN"}, "token refers to an environment variable"),
        ({"engine": "Mooncake"}, "Mooncake listens on every interface"),
        ({"engine": "Yuanrong"}, "Yuanrong listens on a port that any user can reach"),
        ({"engine": "Stream", "protocol": "rdma"}, "engine Stream has only TCP"),
        ({"drain_timeout": "soon"}, "drain_timeout is 'soon'"),
    ],
)
def test_a_bad_config_names_its_key(make, config, message):
    with pytest.raises(ValueError, match=message):
        make(**config)


def test_the_yuanrong_keys_choose_the_engine_its_device_and_its_port(own_network):
    """Yuanrong and its NPU are doubles."""
    source = """
import torch, torch_npu
from stagewire.omni import StagewireConnector
config = {"protocol": "ascend", "memory_pool_device": "npu", "memory_pool_size": 1 << 23}
config |= {"insecure": True, "host": "127.0.0.1"}
sender = StagewireConnector(config | {"zmq_port": 0, "rpc_port": 21001, "device_name": "npu:1"})
with sender, StagewireConnector(config | {"zmq_port": 0, "role": "receiver"}) as receiver:
    _, _, metadata = sender.put("0", "1", "k", torch.arange(99999))
    found = receiver.get("0", "1", "k", metadata)[0].as_tensor(torch.int64, [99999])
    context = sender._route.wire.client.engine("sender", "~peers").context()
    print(found.equal(torch.arange(99999)), context.server.name, context.memory.device)
"""
    path = f"{Path(__file__).parents[1] / 'doubles'}:{os.environ.get('PYTHONPATH', '')}"
    said = subprocess.check_output(
        [sys.executable, "-c", source], env=os.environ | {"PYTHONPATH": path}
    )
    assert said.split() == [b"True", b"127.0.0.1:21001", b"npu:1"]


def test_a_device_or_an_engine_that_is_missing_shows_at_once_or_in_health(make):
    with pytest.raises(stagewire.EngineUnavailable, match="no working npu device"):
        make(memory_pool_device="npu", insecure=True, host="127.0.0.1")
    connector = make(engine="Mooncake", insecure=True, host="127.0.0.1")
    assert connector.put("0", "1", "k", bytes(MiB)) == (False, 0, None)
    assert "Mooncake cannot be loaded" in connector.health()["error"]


def test_closing_the_last_instance_ends_its_engine_and_spares_its_tensors(
    own_network, peers_folder
):
    source = """
import gc, pathlib, weakref
from stagewire.omni import StagewireConnector
config = {"engine": "Mooncake", "insecure": True, "host": "127.0.0.1", "memory_pool_size": 1 << 23}
with StagewireConnector(config) as connector:
    kept = connector.get("0", "1", "k", connector.put("0", "1", "k", b"x" * 99999)[2])[0]
    context = weakref.ref(connector._route.wire.client.engine("sender", "~peers").context())
gc.collect()
tables = (pathlib.Path(f"/proc/self/net/{name}").read_text() for name in ("tcp", "tcp6"))
print(context(), kept.to_bytes() == b"x" * 99999, sum(table.count(" 0A ") for table in tables))
"""
    env = os.environ | {"PYTHONPATH": f"{peers_folder}:{os.environ.get('PYTHONPATH', '')}"}
    assert (
        subprocess.check_output([sys.executable, "-c", source], env=env).split()
        == b"None True 0".split()
    )


def test_both_entry_points_register_it_and_do_nothing_without_vllm_omni():
    for group in ("vllm_omni.general_plugins", "vllm.general_plugins"):
        assert entry_points(group=group)["stagewire"].load() is register
    register()
    assert "vllm_omni" not in sys.modules


def test_writing_to_a_buffer_changes_nothing_that_was_put(own_network):
    with StagewireConnector({"memory_pool_size": 16 * MiB}) as connector:
        _, _, metadata = connector.put("0", "1", "k", b"\1" * MiB)
        buffer, _ = connector.get("0", "1", "k", metadata)
        puts = {}
        for number in (1, 2, 3):
            puts[number] = connector.put("1", "2", str(number), buffer)[2]
            buffer.tensor.add_(1)
        for number, metadata in puts.items():
            found, _ = connector.get("1", "2", str(number), metadata)
            assert found.tensor.unique().tolist() == [number]
