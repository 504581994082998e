"""transport.checksum and transport.tls."""

import dataclasses
import ssl

import msgspec
import pytest

import stagewire
from dev.rig import wait_until
from stagewire.agent.tls import Session
from stagewire.errors import ProtocolError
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
    wait_empty,
)

CHECKSUM, TLS = {"transport": {"checksum": True}}, {"transport": {"tls": True}}
MARK = b"a recognisable stretch of bytes."


def spoiling(times):
    """Alters the first `times` chunks that hold the mark."""
    left = [times]

    def alter(data):
        if left[0] and MARK in data:
            left[0] -= 1
            return data.replace(MARK, MARK.upper(), 1)
        return data

    return alter


def marked(size):
    return b"\0" * 1000 + MARK + bytes(size)


def test_without_a_checksum_a_spoilt_byte_goes_unnoticed(edge):
    rig, a, b = edge()
    with Proxy(rig, a) as proxy:
        proxy.alter = spoiling(1)
        a.wire.put("b", "k", marked(KiB))
        assert b.wire.get("a", "k") != marked(KiB)


@pytest.mark.parametrize("size", [KiB, 2 * MiB])
@pytest.mark.parametrize("verb", ["get", "take", "poll"])
def test_a_mismatch_is_fetched_again(edge, size, verb):
    rig, a, b = edge(spec=CHECKSUM)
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


@pytest.mark.parametrize("same_node", ["Network", "SharedMemory"])
def test_a_payload_spoilt_at_its_sender_is_reported_and_the_edge_goes_on(edge, same_node):
    rig, a, b = edge(spec={"transport": {"checksum": True, "sameNode": same_node}})
    out = a.wire.empty("b", MiB, "u1")
    a.wire.offer("b", "spoilt", out)
    a.wire.offer("b", "next", 1)
    out[-1] ^= 1
    del out
    with pytest.raises(stagewire.PayloadLost, match="a -> b: the checksum of 'spoilt' was wrong"):
        b.wire.take("a")
    assert b.wire.take("a") == ("next", 1)
    wait_empty(a, b)
    assert [event.reason for event in wait_until(lambda: rig.events)] == ["PayloadsCorrupted"]


def test_a_mismatch_in_a_batch_keeps_the_offers_in_order(edge):
    rig, a, b = edge(spec=CHECKSUM)
    with Proxy(rig, a) as proxy:
        proxy.alter = spoiling(1)
        for index in range(200):
            a.wire.offer("b", str(index), MARK if index == 100 else b"")
        assert [b.wire.take("a")[0] for _ in range(200)] == list(map(str, range(200)))
    assert inbound(b).mismatches == 1


def test_a_payload_that_goes_through_the_bounce_buffer_is_checked_too(edge):
    rig, a, b = edge(spec=CHECKSUM, inFlight=1)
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
    assert "a fetch failed" in b.log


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
    rig, old_a, old_b = edge()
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
