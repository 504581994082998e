"""Writes samples of all that is sent or saved, which later releases must still read.

Run `python -m dev.formats` when the protocol's version is raised. Never rewrite an older folder.
"""

import contextlib
import gzip
import itertools
import json
import re
import uuid
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
import torch
from msgspec import inspect

from dev import ROOT
from dev.fuzz.draws import UIDS
from dev.rig import Rig, wait_until
from stagewire import codec
from stagewire.codec import checksum
from stagewire.protocol import VERSION, control, handshake, local, peer
from stagewire.protocol.descriptor import Descriptor
from stagewire.protocol.keys import batch_key, offer_key
from stagewire.stage.notes import Note
from stagewire.streams.batches import Batch

FOLDER = ROOT / "tests/formats"
KINDS = {
    kind.__name__: kind
    for union in (local.Request, local.Reply, peer.FromReceiver, peer.FromSender)
    for kind in get_args(union)
} | {
    kind.__name__: kind
    for kind in (
        *(peer.Greeting, peer.Verdict, peer.Ping, peer.Share, peer.Shared),
        *(control.Assignment, control.Report, control.Pulse, Descriptor, Batch, Note),
    )
}


def sample_value() -> dict[Any, Any]:
    return {
        "plain": [None, True, -(2**70), 1.5, 2j, Decimal("1.10"), "é\ud800", (b"x" * 300,)],
        7: (torch.arange(40_000) % 9).bfloat16(),
        "array": np.arange(60_000, dtype="<i4").reshape(200, -1) % 7,
    }


def fixed_layouts() -> dict[str, str]:
    """What is not a message, and so cannot gain a field."""
    openings = [handshake.opening(bytes([n]) * handshake.NONCE_SIZE) for n in (1, 2)]
    transcript = handshake.Transcript(b"secret", UIDS[0], *openings)
    checksum.seal("key", [memoryview(sealed := codec.encode(["a", b"x" * 300]).snapshot())])
    found = {
        "opening": openings[0],
        "proofs": transcript.proof("sender") + transcript.proof("receiver"),
        "TLS name": transcript.tls_name(b"greeting").encode(),
        "fetch, and its answers": peer.FETCH.pack(1, 2, 3) + peer.FOUND + peer.NOT_FOUND,
        "sealed payload": bytes(sealed),
        "keys": (batch_key("k", 1, 2) + offer_key("k")).encode(),
    }
    return {name: data.hex() for name, data in found.items()}


def _messages() -> dict[str, Any]:
    found = {}
    for name, kind in KINDS.items():
        data = msgspec.msgpack.encode(_full(inspect.type_info(kind), itertools.count(2)))
        fields = msgspec.json.encode(msgspec.msgpack.decode(data, type=kind))
        found[name] = {"bytes": data.hex(), "fields": json.loads(fields)}
    return found


def _full(kind: inspect.Type, numbers: Iterator[int], default: Any = None) -> Any:
    """A value with every field set, each as far as possible unlike the others and its default."""
    match kind:
        case inspect.StructType() | inspect.NamedTupleType():
            if kind.cls is local.Loan and (number := next(numbers)) > 2:  # loans hold loans
                return local.Loan(number, 0, 0, 0)
            return kind.cls(**{f.name: _full(f.type, numbers, f.default) for f in kind.fields})
        case inspect.UnionType():
            return _full(kind.types[0], numbers)
        case inspect.LiteralType():
            return next(value for value in kind.values if value != default)
        case inspect.ListType() | inspect.VarTupleType():
            return [_full(kind.item_type, numbers)]
        case inspect.TupleType():
            return [_full(each, numbers) for each in kind.item_types]
        case inspect.DictType():
            return {_full(kind.key_type, numbers): _full(kind.value_type, numbers)}
        case inspect.IntType() | inspect.FloatType():
            value = (next(numbers) + (kind.ge or 0)) * (kind.multiple_of or 1)
            return min(value, kind.le or value)
        case inspect.StrType():
            texts = str(uuid.UUID(int=(number := next(numbers)))), f"host:{number}"
            text = next(text for text in texts if re.search(kind.pattern or "", text))
            return text[-(kind.max_length or 0) :]
        case inspect.BoolType():
            return default is not True
    return bytes([next(numbers)]) * (getattr(kind, "min_length", None) or 3)


def _pods(folder: Path) -> None:
    """A sender with a put, an offer and a claim, and the receiver that has that claim."""
    rig = Rig([{"from": "a", "to": "b", "payloadSize": "256Ki", "ttl": "999999h"}])
    with contextlib.closing(rig):
        a, b = rig.add("a"), rig.add("b")
        rig.wait_connected()
        a.wire.put("b", "kept", sample_value())
        a.wire.offer("b", "offered", "small")
        a.wire.put("b", "claimed", sample_value())
        with contextlib.suppress(TimeoutError):
            b.wire.get("a", "claimed", timeout=0)
        wait_until(lambda: b.wire.figures().inbound["a"].used)
        for pod in (a, b):
            pod.kill()
            (own := folder / pod.pod.plan.stage).mkdir()
            (own / "pool.gz").write_bytes(
                gzip.compress((pod.folder / "pool").read_bytes(), mtime=0)
            )
            (own / "assignment.json").write_bytes((pod.folder / "assignment.json").read_bytes())
            (own / "plan.json").write_bytes(msgspec.json.encode(pod.pod.plan))


if __name__ == "__main__":
    (fresh := FOLDER / str(VERSION)).mkdir(parents=True)
    (fresh / "messages.json").write_text(json.dumps(_messages(), indent=1) + "\n")
    (fresh / "layouts.json").write_text(json.dumps(fixed_layouts(), indent=1) + "\n")
    _pods(fresh)
