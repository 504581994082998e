"""transport.checksum and transport.tls."""

import dataclasses
import ssl
import subprocess
import sys

import msgspec
import numpy as np
import pytest
import xxhash

import stagewire
from dev.rig import wait_until
from stagewire.agent.tls import Session
from stagewire.errors import ProtocolError
from stagewire.omni.inject import inject
from stagewire.protocol.peer import CHECKED, pack_request
from stagewire_operator.api.spec import Transport
from stagewire_operator.local.runner import write_secret
from tests.process.helpers import (
    KiB,
    MiB,
    Proxy,
    dial,
    inbound,
    is_payload,
    outbound,
    payload,
    poll,
    program,
    wait_empty,
)

UNCHECKED, TLS = {"transport": {"checksum": False}}, {"transport": {"tls": True}}
MARK = b"a recognisable stretch of bytes."


def spoiling(times, mark=MARK):
    """Alters the first `times` chunks that hold the mark."""
    left = [times]

    def alter(data):
        if left[0] and mark in data:
            left[0] -= 1
            return data.replace(mark, mark.swapcase(), 1)
        return data

    return alter


def marked(size):
    return b"\0" * 1000 + MARK + bytes(size)


def test_without_a_checksum_a_spoilt_byte_goes_unnoticed(edge):
    rig, a, b = edge(spec=UNCHECKED)
    with Proxy(rig, a) as proxy:
        proxy.alter = spoiling(1)
        a.wire.put("b", "k", marked(KiB))
        assert b.wire.get("a", "k") != marked(KiB)


@pytest.mark.parametrize("size", [KiB, 2 * MiB])
@pytest.mark.parametrize("verb", ["get", "take", "poll"])
def test_a_mismatch_is_fetched_again(edge, size, verb):
    rig, a, b = edge()
    with Proxy(rig, a) as proxy:
        proxy.alter = spoiling(2)
        (a.wire.offer if verb == "take" else a.wire.put)("b", "k", marked(size))
        receive = {
            "get": lambda: b.wire.get("a", "k"),
            "take": lambda: b.wire.take("a")[1],
            "poll": lambda: wait_until(lambda: poll(b.wire.get, "a", "k"))[0],
        }
        assert receive[verb]() == marked(size)
        wait_empty(a, b)
    assert (inbound(b).mismatches, outbound(a).mismatches, outbound(a).delivered) == (2, 2, 1)


@pytest.mark.parametrize("size", [KiB, MiB])
def test_a_payload_spoilt_every_time_is_reported_and_the_edge_goes_on(edge, size):
    rig, a, b = edge()
    with Proxy(rig, a) as proxy:
        proxy.alter = spoiling(100)
        a.wire.offer("b", "spoilt", marked(size))
        a.wire.offer("b", "next", 1)
        with pytest.raises(stagewire.PayloadLost, match="a -> b: the checksum of 'spoilt' was"):
            b.wire.take("a")
        assert b.wire.take("a") == ("next", 1)
        wait_empty(a, b)
    assert [event.reason for event in wait_until(lambda: rig.events)] == ["PayloadsCorrupted"]


def test_chunks_tensors_from_empty_and_a_payload_still_being_written_are_checked(edge, background):
    rig, a, b = edge(payloadSize="40Mi", inFlight=1)
    with Proxy(rig, a) as proxy:
        for size in (0, MiB):
            proxy.alter = spoiling(1)
            with a.wire.open_stream("b", f"stream {size}") as stream:
                for chunk in (chunks := [1, marked(size), 3]):
                    stream.send(chunk)
            assert list(b.wire.read_stream("a", f"stream {size}")) == chunks

        proxy.alter = spoiling(1)
        out = a.wire.empty("b", len(marked(MiB)), "u1")
        out.data[:] = marked(MiB)
        a.wire.put("b", "empty", out)
        assert b.wire.get("a", "empty").tobytes() == marked(MiB)

        proxy.alter = spoiling(1)
        getting = background(b.wire.get, "a", "awaited")
        wait_until(lambda: inbound(b).waiting)
        a.wire.put("b", "awaited", np.frombuffer(marked(33 * MiB), "u1"))
        assert getting.result().tobytes() == marked(33 * MiB)
    assert inbound(b).mismatches == 4


def test_a_spoilt_key_or_a_run_of_zeros_costs_only_another_try(edge):
    rig, a, b = edge()
    with Proxy(rig, a) as proxy:
        for size in (KiB, MiB):
            proxy.alter = spoiling(1)
            a.wire.put("b", MARK.decode(), bytes(size))
            assert b.wire.get("a", MARK.decode()) == bytes(size)
            proxy.alter = spoiling(1)
            a.wire.offer("b", MARK.decode(), bytes(size))
            assert b.wire.take("a") == (MARK.decode(), bytes(size))

        zeroed = []

        def zero_to_the_end(data):
            if zeroed or MARK not in data:
                return data
            zeroed.append(start := data.index(b"Claim"))
            return data[:start].ljust(len(data), b"\0")

        proxy.alter = zero_to_the_end
        a.wire.put("b", "k", MARK)
        assert b.wire.get("a", "k") == MARK
        wait_empty(a, b)
    assert zeroed
    assert "damaged on the network" in b.log


def test_a_spoilt_fetch_or_answer_costs_only_another_try(edge):
    rig, a, b = edge()
    with dial(a, b, "bulk") as bulk:
        bulk.sendall(b"\2" + pack_request(1, 0, 1)[1:])
        assert bulk.recv(100) == b""
    with Proxy(rig, a) as proxy:
        proxy.alter = spoiling(1, CHECKED)
        a.wire.put("b", "k", bytes(MiB))
        assert b.wire.get("a", "k") == bytes(MiB)
    assert "the answer to a fetch was damaged" in b.log


def test_a_program_needs_no_xxhash(edge):
    _, a, b = edge()
    source = "sys.modules['xxhash'] = None; wire.put('b', 'k', [bytes(n) for n in (1, 1 << 20)])"
    with program(a, source):
        assert b.wire.get("a", "k") == [bytes(1), bytes(MiB)]


def test_the_injected_folder_hashes_as_xxhash_does_in_an_image_that_lacks_it(tmp_path):
    inject(tmp_path)
    source = """if True:
        import sys
        sys.modules["xxhash"] = None
        from stagewire.codec.checksum import new_hasher
        hasher = new_hasher()
        for part in (b"read-only", memoryview(bytearray(range(256)) * 999)[3:], bytearray()):
            hasher.update(part)
        print(hasher.intdigest())
    """
    said = subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path)
    assert int(said) == xxhash.xxh3_64_intdigest(b"read-only" + (bytes(range(256)) * 999)[3:])


def test_a_mismatch_in_a_batch_keeps_the_offers_in_order(edge):
    rig, a, b = edge()
    with Proxy(rig, a) as proxy:
        proxy.alter = spoiling(1)
        for index in range(200):
            a.wire.offer("b", str(index), MARK if index == 100 else b"")
        assert [b.wire.take("a")[0] for _ in range(200)] == list(map(str, range(200)))
    assert inbound(b).mismatches == 1


def test_a_payload_that_goes_through_the_bounce_buffer_is_checked_too(edge):
    rig, a, b = edge(inFlight=1)
    a.wire.put("b", "kept", payload("kept", 4 * MiB))
    kept = b.wire.get("a", "kept")
    with Proxy(rig, a) as proxy:
        proxy.alter = spoiling(1)
        a.wire.put("b", "k", marked(3 * MiB))
        assert b.wire.get("a", "k") == marked(3 * MiB)
    assert (inbound(b).mismatches, is_payload(kept, "kept", 4 * MiB)) == (1, True)


@pytest.mark.parametrize(("spec", "readable"), [({}, True), (TLS, False)])
def test_with_tls_no_key_or_payload_can_be_read_off_the_link(edge, spec, readable):
    rig, a, b = edge(spec=spec)
    with Proxy(rig, a) as proxy:
        seen = []
        proxy.alter = lambda data: seen.append(data) or data
        for size in (KiB, 4 * MiB):
            a.wire.put("b", "a telling key", marked(size))
            assert b.wire.get("a", "a telling key") == marked(size)
    assert [text in b"".join(seen) for text in (MARK, b"a telling key")] == [readable] * 2


def test_with_tls_an_altered_byte_breaks_the_connection_and_the_payload_still_arrives(edge):
    rig, a, b = edge(spec=TLS)
    with Proxy(rig, a) as proxy:
        altered = []

        def alter(data):
            if len(data) > 10 * KiB and not altered:
                altered.append(True)
                return data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]
            return data

        proxy.alter = alter
        a.wire.put("b", "k", payload("k", 8 * MiB))
        assert is_payload(b.wire.get("a", "k"), "k", 8 * MiB)
    assert "a bulk connection failed" in b.log


def test_tls_is_version_1_3_and_each_end_refuses_another_certificate(edge, tmp_path, monkeypatch):
    _, a, b = edge(spec=TLS)
    with dial(a, b, "bulk", tls=True) as connection:
        assert connection.version() == "TLSv1.3"
    with pytest.raises(ProtocolError, match="requires TLS"):
        dial(a, b, "bulk")

    foreign = write_secret(tmp_path, b"another pipeline's").with_name("tls.pem")
    with pytest.raises(ssl.SSLCertVerificationError):
        dial(a, b, "bulk", tls=True, identity=foreign)

    genuine = Session.for_receiver

    def with_foreign_certificate(identity, name):
        session = genuine(identity, name)
        session.context.load_cert_chain(foreign)
        return session

    def from_another_handshake(identity, name):
        return genuine(identity, "f" + name)

    for impostor in (with_foreign_certificate, from_another_handshake):
        monkeypatch.setattr(Session, "for_receiver", impostor)
        with pytest.raises(ssl.SSLError, match=r"ALERT|UNRECOGNIZED"):
            dial(a, b, "bulk", tls=True).recv(1)
    a.wire.put("b", "k", payload("k", 2 * MiB))
    assert is_payload(b.wire.get("a", "k"), "k", 2 * MiB)


def test_pods_from_before_and_after_turning_these_on_work_together(edge):
    rig, old_a, old_b = edge(spec=UNCHECKED)
    transport = Transport(same_node="SharedMemory", checksum=True, tls=True)
    spec = msgspec.structs.replace(rig.pipeline.spec, transport=transport)
    rig.pipeline = dataclasses.replace(rig.pipeline, spec=spec)
    new_a, new_b = rig.add("a"), rig.add("b")
    assert new_a.pod.plan.agent.transport.tls
    for a in (old_a, new_a):
        for b in (old_b, new_b):
            key = a.uid + b.uid
            a.wire.put("b", key, payload(key, 2 * MiB))
            assert is_payload(b.wire.get("a", key), key, 2 * MiB)
