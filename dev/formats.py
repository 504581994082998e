"""Writes samples of all that is sent or saved, which later releases must still read.

Run `python -m dev.formats` when the protocol's version is raised. Never rewrite an older folder.
"""

import contextlib
import gzip
import json
import random
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
import torch

from dev import ROOT
from dev.fuzz.draws import Draws
from dev.rig import Rig, wait_until
from stagewire.protocol import VERSION, control, local, peer
from stagewire.protocol.descriptor import Descriptor

FOLDER = ROOT / "tests/formats"
KINDS = {
    kind.__name__: kind
    for union in (local.Request, local.Reply, peer.FromReceiver, peer.FromSender)
    for kind in get_args(union)
} | {
    kind.__name__: kind
    for kind in (
        *(peer.Greeting, peer.Verdict, peer.Ping, peer.Share, peer.Shared),
        *(control.Assignment, control.Report, control.Pulse, Descriptor),
    )
}


def sample_value() -> dict[Any, Any]:
    return {
        "plain": [None, True, -(2**70), 1.5, 2j, Decimal("1.10"), "é\ud800", (b"x" * 300,)],
        7: (torch.arange(40_000) % 9).bfloat16(),
        "array": np.arange(60_000, dtype="<i4").reshape(200, -1) % 7,
    }


def _messages() -> dict[str, Any]:
    """Of each kind, the fullest valid one among some that are drawn."""
    found = {}
    for name, kind in KINDS.items():
        drawn = []
        for seed in range(3000):
            data = msgspec.msgpack.encode(Draws(random.Random(seed).randbytes(600)).of(kind))
            with contextlib.suppress(msgspec.DecodeError):
                fields = msgspec.json.encode(message := msgspec.msgpack.decode(data, type=kind))
                if len(data) < 700:
                    drawn.append((len(msgspec.to_builtins(message)), data, fields))
        _, data, fields = max(drawn, key=lambda each: each[0])
        found[name] = {"bytes": data.hex(), "fields": json.loads(fields)}
    return found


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
    _pods(fresh)
