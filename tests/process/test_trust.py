"""Who may talk to an agent, and what happens to those who may not."""

import contextlib
import os
import socket
import struct
import zlib
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from dev.rig import wait_until
from stagewire.curve import KeyPair
from stagewire.errors import ProtocolError
from stagewire.protocol import handshake, local
from stagewire.protocol.address import Address
from stagewire.protocol.control import Assignment, Heartbeat, Report, Routes
from stagewire.protocol.framing import frame
from stagewire.protocol.peer import NOT_FOUND, Greeting, pack_request
from tests.process.helpers import MiB, dial, is_payload, payload


def read_to_end(connection):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(4096):
            data += more
    return data


def assert_serves(a, b):
    a.wire.put("b", "after", payload("after", 2 * MiB))
    assert is_payload(b.wire.get("a", "after"), "after", 2 * MiB)


def test_only_a_listed_receiver_with_the_secret_is_admitted(edge):
    _, a, b = edge()
    stranger = "00000000-0000-0000-0000-000000000000"
    other_stage = msgspec.structs.replace(b.pod.plan.agent, stage="c")
    for changes, reason in [
        ({"secret": b"another pipeline's"}, "proof is wrong"),
        ({"config": other_stage}, "no edge to c"),
    ]:
        with pytest.raises(ProtocolError, match=reason):
            dial(a, b, **changes)
    with pytest.raises(ProtocolError, match="proof is wrong"):
        dial(a, b, uid=stranger)
    with pytest.raises(ProtocolError, match="not been told"):
        dial(a, SimpleNamespace(env=b.env | {"STAGEWIRE_POD_UID": stranger}))
    assert_serves(a, b)


def test_a_wrong_proof_or_garbage_gets_nothing_past_the_handshake(edge):
    _, a, b = edge()
    forged = handshake.opening(bytes(32)) + bytes(32) + frame(Greeting(b.uid, "b", "link"))
    for data in (forged, os.urandom(4096), b"\xff" * 64):
        with socket.create_connection((a.host, a.ports.data), timeout=20) as connection:
            connection.sendall(data)
            assert len(read_to_end(connection)) <= handshake.OPENING_SIZE + handshake.PROOF_SIZE
    assert_serves(a, b)


def test_peers_that_never_speak_keep_nobody_out(edge):
    _, a, b = edge()
    with contextlib.ExitStack() as stack:
        address = a.host, a.ports.data
        silent = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(300)]
        assert_serves(a, b)
        assert read_to_end(silent[-1]) == b""


def test_a_huge_length_or_a_stale_id_is_refused_even_from_a_peer(edge):
    _, a, b = edge()
    a.wire.put("b", "unclaimed", payload("unclaimed", MiB))
    with dial(a, b, "bulk") as bulk:
        bulk.sendall(pack_request(1, 0, 1 << 60))
        assert bulk.recv(100) == NOT_FOUND
    with dial(a, b) as link:
        link.sendall(
            (sizes := struct.pack("<III", 0xFFFFFFFF, 0, 0)) + struct.pack("<I", zlib.crc32(sizes))
        )
        assert len(read_to_end(link)) < 100
    assert_serves(a, b)


def test_a_client_that_breaks_the_protocol_is_dropped_and_an_old_one_told_what_to_do(edge):
    _, a, b = edge()
    negative = local.Reserve("b", Address("put", "k"), -5, 0)
    for data in (b"\xff" * 16, b"\3\0\0\0abc", frame((1, negative))):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(a.socket))
            connection.sendall(data)
            assert read_to_end(connection) == b""
    for version in (0, 99):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(a.socket))
            connection.sendall(frame(local.Hello(version)))
            assert b"set spec.agent.image" in connection.recv(4096)
    assert_serves(a, b)


@contextlib.contextmanager
def control(rig, pod, keys, term=0):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.routing_id = b"%d" % term
        dealer.rcvtimeo = 20_000
        dealer.curve_publickey, dealer.curve_secretkey = keys
        dealer.curve_serverkey = KeyPair.derive(rig.secret, "agent").public
        with dealer.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            dealer.connect(f"tcp://{pod.host}:{pod.ports.control}")
            yield dealer, refusals


def test_only_the_operators_key_can_assign(edge):
    rig, a, b = edge()
    with control(rig, b, zmq.curve_keypair()) as (dealer, refusals):
        with contextlib.suppress(zmq.Again):
            dealer.send(msgspec.msgpack.encode(Assignment(b.uid, 99, Routes())), zmq.DONTWAIT)
        assert refusals.poll(20_000)
    assert_serves(a, b)


def send_assignment(dealer, assignment):
    """The summary of what the agent holds afterwards."""
    dealer.send(msgspec.msgpack.encode(assignment))
    while isinstance(
        heard := msgspec.msgpack.decode(dealer.recv(), type=Report | Heartbeat), Heartbeat
    ):
        pass
    return heard.assignment


def test_a_deposed_leader_is_ignored_also_after_a_restart_and_draws_no_reports(edge):
    rig, _, b = edge()
    routes, keys = rig.reports[b.uid].assignment.routes, KeyPair.derive(rig.secret, "operator")
    rig.stop_operator()
    current = (whole := Assignment(b.uid, 1, routes, term=5)).summary()
    with control(rig, b, keys, term=5) as (leader, _):
        assert send_assignment(leader, whole) == current
        with control(rig, b, keys, term=4) as (deposed, _):
            assert send_assignment(deposed, Assignment(b.uid, 99, Routes(), term=4)) == current
            for _ in range(2):
                assert msgspec.msgpack.decode(leader.recv(), type=Report | Heartbeat).uid == b.uid
            assert not deposed.poll(0)
    b.restart()
    with control(rig, b, keys, term=4) as (deposed, _):
        assert send_assignment(deposed, Assignment(b.uid, 99, Routes(), term=4)) == current


def test_an_older_number_or_another_pods_assignment_is_ignored(edge):
    rig, a, b = edge()
    held = rig.reports[b.uid].assignment
    rig.stop_operator()
    with control(rig, b, KeyPair.derive(rig.secret, "operator")) as (dealer, _):
        assign = partial(send_assignment, dealer)
        assert assign(Assignment(b.uid, held.number, Routes())) == held.summary()
        assert assign(Assignment(a.uid, 99, Routes())) == held.summary()
        assert_serves(a, b)
        assert assign(Assignment(b.uid, 99, Routes())).number == 99
    rig.push()  # a new operator, which has no idea of that number
    wait_until(lambda: b.uid in rig.reports and rig.reports[b.uid].assignment.number > 99)
    assert_serves(a, b)
