"""What a machine lacks is named in an error."""

import platform

import pytest

import stagewire
from stagewire.omni import StagewireConnector
from stagewire.shared.futex import SIZE, Futex
from stagewire.standalone import membership
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.local import RunFailed, folder, runner
from stagewire_operator.local.manifest import Manifest
from tests.specs import manifest


def test_an_architecture_with_an_unknown_futex_call(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "mips")
    (futex := Futex(memoryview(bytearray(SIZE)))).wake()
    with pytest.raises(stagewire.StagewireError, match="does not work on mips, only on x86_64"):
        futex.wait(lambda: False, 0)


def test_a_bare_host_with_no_shared_memory(monkeypatch, tmp_path):
    monkeypatch.delenv("STAGEWIRE_SOCKET", raising=False)
    monkeypatch.setattr(membership, "_MEMORY_FOLDER", tmp_path / "shm")
    with pytest.raises(stagewire.AgentUnavailable, match="shm; mount a writable tmpfs there"):
        StagewireConnector({})


def test_a_local_run_with_no_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(folder, "MEMORY_FOLDER", tmp_path / "shm")
    with pytest.raises(RunFailed, match="shm; mount a writable tmpfs there"):
        runner.run(Manifest(parse_pipeline(manifest()), {}, []), None)
