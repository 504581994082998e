"""One conformance suite against every engine, run as a user runs it; and Yuanrong's binding."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dev import ROOT
from stagewire.doctor.conformance import CHECKS

DOUBLES = ROOT / "tests/doubles"


def doctor(*arguments, path=""):
    argv = [Path(sys.executable).with_name("stagewire"), "doctor", *arguments]
    env = os.environ | {"PYTHONPATH": f"{path}:{os.environ.get('PYTHONPATH', '')}"}
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout


@pytest.mark.parametrize(
    ("engine", "device"),
    [
        ("Stream", "cpu"),
        ("Mooncake", "cpu"),
        ("Yuanrong", "npu"),
    ],
)
def test_every_engine_conforms(engine, device, own_network, peers_folder):
    """Yuanrong and its NPU are doubles."""
    path = DOUBLES if engine == "Yuanrong" else peers_folder
    status, said = doctor("--engine", engine, "--device", device, path=path)
    assert (status, said.count("\nok ")) == (0, len(CHECKS) + 1), said
    assert said.endswith(f" GB/s\n{engine} conforms here.\n")


def test_an_engine_that_corrupts_does_not_conform(tmp_path):
    (tmp_path / "yr").mkdir()
    source = (DOUBLES / "yr/datasystem/__init__.py").read_text()
    flawed = source.replace("_ASK.pack(there, size)", "_ASK.pack(there + (size > 1e6), size)")
    (tmp_path / "yr/datasystem.py").write_text(flawed)
    (tmp_path / "yr/__init__.py").touch()
    status, said = doctor("--engine", "Yuanrong", path=f"{tmp_path}:{DOUBLES}")
    assert (status, "FAILED  Every kind of value" in said) == (1, True), said


def test_the_real_yuanrong_starts_without_an_npu_and_fails_its_first_read(
    own_network, peers_folder, tmp_path
):
    (tmp_path / "torch_npu.py").symlink_to(DOUBLES / "torch_npu.py")
    status, said = doctor("--engine", "Yuanrong", path=f"{tmp_path}:{peers_folder}")
    assert (status, "has no NPU runtime (CANN): code=8" in said) == (1, True), said


@pytest.mark.parametrize(
    ("engine", "protocol", "variable", "fault"),
    [
        ("Mooncake", "rdma", "", "it needs an active RDMA card"),
        ("Mooncake", "rdma", "MC_FORCE_TCP", "with MC_FORCE_TCP set, Mooncake may use TCP"),
        ("Mooncake", "ascend", "", "install a build of it that has ascend"),
        ("Stream", "rdma", "", "Stream uses only TCP"),
    ],
)
def test_no_other_protocol_falls_back_to_tcp(
    engine, protocol, variable, fault, own_network, peers_folder, monkeypatch
):
    if variable:
        monkeypatch.setenv(variable, "1")
    elif any(Path("/dev/infiniband").glob("uverbs*")):
        pytest.skip("this machine has an RDMA card")
    status, said = doctor("--engine", engine, "--protocol", protocol, path=peers_folder)
    assert fault in said
    assert status == 1


def test_with_no_device_it_says_so():
    status, said = doctor("--engine", "Yuanrong")
    assert (status, "No module named 'torch_npu'" in said) == (1, True), said


INTERFACE = """
import ctypes, inspect, json, re
from yr.datasystem import TransferEngine as Engine

def parameters(method):
    if inspect.isfunction(method):
        return list(inspect.signature(method).parameters)
    return re.findall(r"(\\w+): ", method.__doc__.partition(")")[0])

def outcome(result):
    return [result.is_error(), int(result.get_code()), result.to_string().partition(",")[0]]

names = "initialize", "get_rpc_port", "register_memory", "batch_transfer_sync_read", "finalize"
engine, memory = Engine(), ctypes.create_string_buffer(4096)
print("\\n" + json.dumps([
    {name: parameters(getattr(Engine, name)) for name in names},
    outcome(engine.initialize("127.0.0.1:21000", "ascend", "npu:0")),
    engine.get_rpc_port(),
    outcome(engine.register_memory(ctypes.addressof(memory), 4096)),
    outcome(Engine().initialize("127.0.0.1:21000", "ascend", "npu:0")),
    outcome(Engine().initialize("127.0.0.1:0", "ascend", "npu:0")),
    outcome(Engine().initialize("127.0.0.1:21001", "ascend", "cpu")),
    outcome(engine.finalize()),
]))
"""


def test_the_double_has_the_real_bindings_signatures_and_results(own_network, peers_folder):
    def interface(folder):
        argv, env = [sys.executable, "-c", INTERFACE], os.environ | {"PYTHONPATH": str(folder)}
        return json.loads(subprocess.check_output(argv, env=env).splitlines()[-1])

    real = interface(peers_folder)
    assert real[0]["initialize"] == ["self", "local_hostname", "protocol", "device_name"]
    assert interface(DOUBLES) == real
