"""transport.sameNode: SharedMemory."""

import contextlib
import os
import socket
from pathlib import Path

import numpy as np
import pytest
import torch

import stagewire
from dev.rig import wait_until
from stagewire.agent.link_frames import LinkReader, link_frame
from stagewire.errors import ProtocolError
from stagewire.protocol import handshake, peer
from stagewire.protocol.address import Address
from stagewire.protocol.framing import frame
from tests.process.helpers import (
    MiB,
    Proxy,
    dial,
    in_pool,
    inbound,
    is_payload,
    outbound,
    payload,
    poll,
    program,
    wait_empty,
)

SHARED = {"transport": {"sameNode": "SharedMemory"}}


def mappings_of(pod):
    """The permissions of this process's mappings of the pod's pool."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    return [line.split()[1] for line in maps if str(pod.folder / "pool") in line]


@pytest.mark.parametrize("checksum", [False, True])
def test_tensors_from_empty_and_elsewhere_arrive_with_no_bytes_on_the_link(edge, checksum):
    rig, a, b = edge(spec={"transport": SHARED["transport"] | {"checksum": checksum}})
    with Proxy(rig, a) as proxy:
        out = a.wire.empty("b", 1_000_003, torch.uint8).fill_(3)
        sent = {"out": out, "part": out[5:20], "copied": payload("k", MiB), "text": "t"}
        a.wire.put("b", "k", sent)
        value = b.wire.get("a", "k")
        wait_until(lambda: not inbound(b).records)
        assert proxy.to_receiver < 2000
    assert (value["out"].equal(out), value["part"].tolist()) == (True, [3] * 15)
    assert (is_payload(value["copied"], "k", MiB), value["text"]) == (True, "t")
    assert in_pool(value["out"].data_ptr(), a)
    del out, sent, value
    wait_empty(a, b)


def test_a_receivers_writes_never_reach_the_sender(edge):
    _, a, b = edge(spec=SHARED)
    out = a.wire.empty("b", MiB, "u1")
    out[:] = 1
    for _ in range(2):
        a.wire.put("b", "k", out)
        received = b.wire.get("a", "k")
        assert received.min() == 1
        received[:] = 2
    assert (out.max(), received.min(), outbound(a).shared) == (1, 2, 2)
    assert sorted(mappings_of(a)) == ["rw-p", "rw-p", "rw-s"]  # both tensors, and the pool


@pytest.mark.parametrize("fault", [None, "sender", "receiver"])
def test_a_kept_slice_outlasts_other_traffic_and_restarts(edge, fault):
    _, a, b = edge(spec=SHARED)
    a.wire.put("b", "kept", payload("kept", 3 * MiB))
    kept = b.wire.get("a", "kept")[-100:]
    if fault:
        (a if fault == "sender" else b).restart()
    for index in range(30):
        a.wire.put("b", str(index), payload(str(index), 3 * MiB))
        assert is_payload(b.wire.get("a", str(index)), str(index), 3 * MiB)
    assert np.array_equal(kept, payload("kept", 3 * MiB)[-100:])
    assert outbound(a).used > 3 * MiB
    del kept
    wait_empty(a, b)


def test_a_kept_view_outlasts_its_senders_pod(edge):
    rig, a, b = edge(spec=SHARED)
    a.wire.put("b", "k", payload("k", MiB))
    kept = b.wire.get("a", "k")
    rig.remove(a)
    (a.folder / "pool").unlink()
    assert is_payload(kept, "k", MiB)


@pytest.mark.parametrize("in_flight", [1, 2, 4])
def test_a_program_that_keeps_everything_pins_half_the_budget_at_most(edge, in_flight):
    _, a, b = edge(spec=SHARED, inFlight=in_flight)
    kept = {}
    for key in map(str, range(12)):
        a.wire.put("b", key, payload(key, 4 * MiB), timeout=10)
        kept[key] = b.wire.get("a", key)
    assert all(is_payload(value, key, 4 * MiB) for key, value in kept.items())
    assert outbound(a).shared == in_flight // 2


def test_a_kept_view_never_keeps_out_a_payload_of_the_declared_size(edge):
    _, a, b = edge(spec=SHARED, inFlight=1)
    a.wire.put("b", "kept", payload("kept", MiB))
    kept = b.wire.get("a", "kept")
    a.wire.put("b", "k", payload("k", 4 * MiB), timeout=5)
    assert is_payload(b.wire.get("a", "k"), "k", 4 * MiB)
    assert is_payload(kept, "kept", MiB)


def test_a_put_that_pinned_views_keep_out_is_told_so(edge):
    _, a, b = edge(spec=SHARED)
    a.wire.put("b", "k", payload("k", 4 * MiB))
    kept = b.wire.get("a", "k")
    with pytest.raises(stagewire.PoolFull, match="receivers on this node still map 1"):
        a.wire.put("b", "whole", bytes(16 * MiB), timeout=0.3)
    del kept
    a.wire.put("b", "whole", bytes(16 * MiB))


def test_the_room_comes_back_from_a_killed_program_and_from_a_poller_that_walks_away(edge):
    _, a, b = edge(spec=SHARED)
    for key in ("held", "polled"):
        a.wire.put("b", key, payload(key, MiB))
    descriptors = len(list(Path(f"/proc/{b.process.pid}/fd").iterdir()))
    with program(b, "kept = wire.get('a', 'held'); print(); input()") as process:
        process.stdout.readline()
    assert not poll(b.wire.get, "a", "polled")
    wait_until(lambda: outbound(a).shared == 2)
    a.wire.discard("b", "polled")
    wait_empty(a, b)
    assert len(list(Path(f"/proc/{b.process.pid}/fd").iterdir())) <= descriptors + 1


def test_pods_on_different_nodes_use_the_network(make_rig):
    rig = make_rig([{"from": "a", "to": "b", "payloadSize": "4Mi"}], **SHARED)
    a, b = rig.add("a", node="one"), rig.add("b", node="two")
    a.wire.put("b", "k", payload("k", MiB))
    assert in_pool(b.wire.get("a", "k").ctypes.data, b)


def test_the_network_serves_when_the_senders_socket_is_missing(edge):
    _, a, b = edge(spec=SHARED)
    (a.folder.parent / f"{a.uid}.sock").unlink()
    a.wire.put("b", "k", payload("k", MiB))
    assert is_payload(b.wire.get("a", "k"), "k", MiB)
    assert "so using the network" in b.log


def test_only_the_claimant_gets_a_descriptor_and_it_is_read_only(edge):
    _, a, b, other = edge(receivers=2, spec=SHARED)
    a.wire.put("b", "k", payload("k", MiB))
    b.kill()
    wait_until(lambda: outbound(a).peers == 1)

    def share(pod, id_):
        with dial(a, pod, "share") as connection:
            connection.sendall(frame(peer.Share(id_)))
            return socket.recv_fds(connection, 4096, 1)[1]

    with dial(a, b) as link:
        link.sendall(link_frame(peer.Want(Address("put", "k"), 1), checksum=True))
        reader, claims = LinkReader(peer.FromSender | peer.Ping), []
        while not claims:
            claims = [m for m in reader.feed(link.recv(4096)) if isinstance(m, peer.Claim)]
        assert share(other, claims[0].id) == []
        (descriptor,) = share(b, claims[0].id)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.write(descriptor, b"x")
    os.close(descriptor)


def test_another_pipelines_pod_gets_no_descriptor(edge):
    _, a, b = edge(spec=SHARED)
    _, _, stranger = edge(spec=SHARED)
    a.wire.put("b", "k", payload("k", MiB))
    with pytest.raises(ProtocolError, match="proof is wrong"):
        dial(a, stranger, "share", node_folder=a.folder.parent)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(a.folder.parent / f"{a.uid}.sock"))
        greeting = frame(peer.Greeting(b.uid, "b", "share"))
        connection.sendall(handshake.opening(bytes(32)) + bytes(32) + greeting)
        with contextlib.suppress(ConnectionResetError):
            while (answer := socket.recv_fds(connection, 4096, 1))[0]:
                assert answer[1] == []
    assert (outbound(a).shared, is_payload(b.wire.get("a", "k"), "k", MiB)) == (0, True)
