"""When Mooncake does not load, the error names the build that would."""

from types import SimpleNamespace

import pytest

from stagewire.engines import mooncake
from stagewire.engines.mooncake_builds import advice
from stagewire.errors import EngineUnavailable

ABSENT = "No module named 'mooncake'"
NAME = "mooncake-transfer-engine"


def lacks(library):
    return f"{library}: cannot open shared object file: No such file or directory"


@pytest.mark.parametrize(
    ("error", "cuda", "said"),
    [
        (ABSENT, "12.8", f"install {NAME} and libibverbs"),
        (ABSENT, "13.0", f"install {NAME}-cuda13 and libibverbs"),
        (ABSENT, "", f"install {NAME}-non-cuda ({NAME}-npu for NPUs) and"),
        (lacks("libcudart.so.12"), "13.0", f"uninstall {NAME}, install {NAME}-cuda13"),
        (lacks("libcudart.so.13"), "12.8", f"uninstall {NAME}-cuda13, install {NAME}"),
        (lacks("libcudart.so.12"), "", f"uninstall {NAME}, install {NAME}-non-cuda, or for a GPU"),
        (lacks("libcudart.so.12"), "12.8", "CUDA 12's libraries to LD_LIBRARY_PATH"),
        (lacks("libcuda.so.1"), "12.8", f"a GPU, or replace the package with {NAME}-non-cuda"),
        (lacks("libibverbs.so.1"), "12.8", "the system package that has libibverbs"),
    ],
)
def test_the_advice_follows_what_is_missing_and_torchs_cuda(error, cuda, said):
    assert said in advice(error, cuda)


@pytest.mark.parametrize("cuda", ["12.8", "13.0"])
def test_it_is_loaded_again_after_torch_which_brings_the_cuda_runtime(monkeypatch, cuda):
    """The installed build is for CUDA 12."""
    loaded = []

    def import_module(name):
        if name == "torch":
            loaded.append(cuda)
            return SimpleNamespace(version=SimpleNamespace(cuda=cuda))
        if loaded != ["12.8"]:
            raise ImportError(lacks("libcudart.so.12"))
        return SimpleNamespace(TransferEngine="the engine")

    monkeypatch.setattr(mooncake, "importlib", SimpleNamespace(import_module=import_module))
    monkeypatch.setattr(mooncake.os, "environ", {})
    if cuda == "12.8":
        assert mooncake.load() == "the engine"
    else:
        with pytest.raises(EngineUnavailable, match=f"libcudart.so.12.*install {NAME}-cuda13"):
            mooncake.load()
