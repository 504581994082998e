"""What every released format's agents sent and saved must still be read."""

import gzip
import json
import os
import subprocess
import sys

import msgspec
import pytest

import stagewire
from dev.formats import FOLDER, KINDS, fixed_layouts, sample_value
from stagewire.codec import encode
from stagewire.protocol import VERSION
from stagewire.protocol.framing import FrameReader
from stagewire_operator.plan.environment import agent_environment
from stagewire_operator.plan.world import PodPlan

every_format = pytest.mark.parametrize("folder", sorted(FOLDER.iterdir()), ids=lambda f: f.name)


def test_the_current_format_has_its_samples():
    assert (FOLDER / str(VERSION)).is_dir(), "run `python -m dev.formats`"


def test_no_fixed_layout_changes_within_a_version():
    assert json.loads((FOLDER / str(VERSION) / "layouts.json").read_text()) == fixed_layouts()


@every_format
def test_frames(folder):
    for name, sample in json.loads((folder / "messages.json").read_text()).items():
        body = bytes.fromhex(sample["bytes"])
        (message,) = FrameReader(KINDS[name]).feed(len(body).to_bytes(4, "little") + body)
        assert _holds(json.loads(msgspec.json.encode(message)), sample["fields"]), name


def _holds(now, then):
    """Fields may have been added since."""
    if isinstance(then, dict):
        return all(name in now and _holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) >= len(then) and all(map(_holds, now, then))
    return now == then


@every_format
def test_agents_carry_on_from_saved_plans_pools_and_assignments(folder, own_network, tmp_path):
    (secret := tmp_path / "secret").write_bytes(b"any")
    agents = []
    try:
        for stage in "ab":
            saved, own = folder / stage, tmp_path / stage
            own.mkdir()
            (own / "pool").write_bytes(gzip.decompress((saved / "pool.gz").read_bytes()))
            (own / "assignment.json").write_bytes(text := (saved / "assignment.json").read_bytes())
            plan = msgspec.json.decode((saved / "plan.json").read_bytes(), type=PodPlan)
            env = os.environ | agent_environment(plan, str(own / "agent.sock"), str(secret), "")
            env |= {"STAGEWIRE_HOST": "127.0.0.1", "STAGEWIRE_POD_UID": json.loads(text)["uid"]}
            agents.append(subprocess.Popen([sys.executable, "-m", "stagewire.agent"], env=env))
        with stagewire.connect(socket=tmp_path / "b/agent.sock") as wire:
            assert wire.take("a") == ("offered", "small")
            for key in ("kept", "claimed"):
                assert encode(wire.get("a", key)).snapshot() == encode(sample_value()).snapshot()
    finally:
        for agent in agents:
            agent.kill()
            agent.wait()
