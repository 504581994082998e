"""What the operator has in common with the agents and objects of every earlier release."""

import json

import msgspec
import pytest

from dev import ROOT
from stagewire.protocol import control

every_format = pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests/formats").iterdir()), ids=lambda folder: folder.name
)


def holds(now, then):
    """Fields may have been added since."""
    if isinstance(then, dict):
        return all(name in now and holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) >= len(then) and all(map(holds, now, then))
    return now == then


@every_format
def test_control_messages_are_still_read(folder):
    for name, sample in json.loads((folder / "messages.json").read_text()).items():
        kind = getattr(control, name)
        message = msgspec.msgpack.decode(bytes.fromhex(sample["bytes"]), type=kind)
        assert holds(json.loads(msgspec.json.encode(message)), sample["fields"]), name
