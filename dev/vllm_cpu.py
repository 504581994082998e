"""Real vLLM for an x86 CPU, in an environment of its own. Run as `python -m dev.vllm_cpu`.

Its makers publish only a CUDA wheel on the package index. This installs that beside CPU torch, and
compiles from their source archive the few kernels that a dense model needs: no mixture of experts,
MLA or FP8, heads of 64 or 128, and float32. VLLM_VERSION chooses the release. The default one
comes with vLLM-Omni, less what only some of its models need.
"""

import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

from dev import CACHE, ROOT, peers, tools
from dev.shell import Unavailable, alone, run, step

VERSION = os.environ.get("VLLM_VERSION", "0.30.0")
FOLDER = CACHE / f"vllm-{VERSION}"
SITE = Path(sysconfig.get_path("purelib", "venv", {"base": str(FOLDER)}))
PYTHON = FOLDER / "bin/python"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FOLDER = FOLDER / "hub/model"  # given a name, vLLM-Omni wants every file of the repository
# What it needs in this build, and on a machine where several servers share a few cores.
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_CACHE": str(FOLDER / "hub"),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # or the first sampled request compiles the sampler
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

_MODEL_FILES = (
    *("config.json", "generation_config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json"),
)
_TORCH = "torch==2.13.0"
_FOR_TESTS = "pytest", "pytest-timeout", "hypothesis", "xxhash", "uvloop", "rich", "cryptography"
_HAS_OMNI = peers.VLLM_OMNI.endswith(f"=={VERSION}")
_FOR_OMNI = (
    *("transformers>=5.13,<5.15", "diffusers==0.40.0", "accelerate==1.12.0", "cache-dit==1.5.0"),
    *("aenum==3.1.16", "av", "gguf", "imageio", "janus", "msgpack", "omegaconf", "prettytable"),
    *("pydantic-settings", "scipy", "soundfile", "soxr"),
)
_TORCH_MEDIA = "torchvision==0.28.0", "torchaudio==2.11.0"
_FOR_NVIDIA = re.compile(
    "torch|PyNv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafe|instantt|quack|tokenspeed|humming",
    re.IGNORECASE,
)
_KERNELS = (
    *("cpu_attn", "utils", "activation", "layernorm", "pos_encoding", "spec_decode_utils"),
    *("cpu_isa", "fp8_quant", "sampling_kernels"),  # from 0.33
)
_LEFT_OUT = re.compile(
    "dnn|int8_quant|moe|gated_delta|gating|mla_decode|conv1d|selective_state|mamba"
)


def install() -> None:
    """With the model, unless they are there. It takes about four minutes."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise Unavailable("vLLM is built here only for Linux on x86")
    with alone("vllm"), tempfile.TemporaryDirectory() as work:
        if (stamp := FOLDER / "installed").exists() and stamp.read_text() == _recipe():
            return
        tools.install_system_packages(
            {"g++": "g++", "ip": "iproute2", "ibv_devices": "ibverbs-utils"}
        )
        run(sys.executable, "-m", "venv", "--clear", FOLDER)
        with step(f"Installing vLLM {VERSION} for a CPU"):
            run(PYTHON, ROOT / "examples/install_torch.py")
            _pip("install", _TORCH, "unearth")
            with _compile_kernels(Path(work)) as compiler:
                _install_wheel(Path(work))
            if compiler.returncode:
                raise Unavailable("vLLM's kernels did not compile")
        for name in ("_C", "_C_AVX2", "_C_AVX512"):  # it chooses by the processor
            shutil.copy(Path(work, "kernels.so"), SITE / f"vllm/{name}.abi3.so")
        for unused in ("include", "test"):  # the image is quicker to build without them
            shutil.rmtree(SITE / "torch" / unused)
        for source in SITE.rglob("*.py"):  # an image rounds times, which would outdate the bytecode
            os.utime(source, (int(source.stat().st_mtime),) * 2)
        download = "download", MODEL, *_MODEL_FILES, "--quiet", "--cache-dir", FOLDER / "hub"
        run(FOLDER / "bin/hf", *download)
        (snapshot,) = FOLDER.glob("hub/models--*/snapshots/*")
        MODEL_FOLDER.symlink_to(snapshot.relative_to(MODEL_FOLDER.parent))
        stamp.write_text(_recipe())


def environment() -> dict[str, str]:
    """For a process that runs `vllm`, or starts one."""
    inherited = {name: v for name, v in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return inherited | ENVIRONMENT | {"PATH": f"{FOLDER}/bin:{os.environ['PATH']}"}


def _recipe() -> str:
    """Raise its first number when a step changes."""
    packages = _TORCH, _FOR_TESTS, _FOR_OMNI, _TORCH_MEDIA, peers.MOONCAKE, peers.VLLM_OMNI
    return f"2 {VERSION} {packages} {MODEL} {sys.version_info[:2]}"


def _pip(*arguments: str | Path) -> None:
    run(PYTHON, "-m", "pip", "--quiet", *arguments)


def _install_wheel(work: Path) -> None:
    _pip("download", "--no-deps", "--dest", work, f"vllm=={VERSION}")
    (wheel,) = work.glob("vllm-*.whl")
    metadata = zipfile.Path(wheel, f"vllm-{VERSION}.dist-info/METADATA").read_text()
    required = re.findall("^Requires-Dist: (.*)", metadata, re.MULTILINE)
    needs = [each for each in required if "extra ==" not in each and not _FOR_NVIDIA.match(each)]
    _pip("install", _TORCH, *_FOR_TESTS, *needs, *_FOR_OMNI * _HAS_OMNI)
    _pip("install", "--no-deps", wheel, peers.MOONCAKE)
    _pip("uninstall", "--yes", "triton")  # this and the libraries are 1.6 GB that only a GPU uses
    for library in (SITE / "vllm").rglob("_*.so"):
        if "rust" not in library.name:
            library.unlink()
    if _HAS_OMNI:
        _pip("install", "--no-deps", peers.VLLM_OMNI, *_TORCH_MEDIA)
        # These two are built for CUDA. vLLM-Omni only has to import them.
        (SITE / "torchvision/_meta_registrations.py").write_text("")
        for library in (SITE / "torchaudio/lib").glob("*.so"):
            library.unlink()


def _compile_kernels(work: Path) -> subprocess.Popen[bytes]:
    # `pip download --no-binary` would start a whole build, only to read the metadata.
    find = FOLDER / "bin/unearth", "--no-binary", "--download", work, f"vllm=={VERSION}"
    subprocess.run(find, check=True, stdout=subprocess.DEVNULL)
    with tarfile.open(work / f"vllm-{VERSION}.tar.gz") as archive:
        archive.extractall(work, (m for m in archive if "/csrc/" in m.name), filter="data")
    source = work / f"vllm-{VERSION}/csrc"
    cpu, torch = source / "cpu", SITE / "torch"

    dispatch = runpy.run_path(str(cpu / "generate_cpu_attn_dispatch.py"))
    dispatch["HEAD_DIMS_32"][:] = 64, 128
    dispatch["HEAD_DIMS_16"].clear()
    dispatch["ISA_FOR_FP8"].clear()
    (cpu / "cpu_attn_dispatch_generated.h").write_text(dispatch["generate_header_file"]())
    bindings = re.sub(
        r"ops\.(?:def|impl)\(.*?\);\n",
        lambda found: "\n" if _LEFT_OUT.search(found[0]) else found[0],
        (cpu / "torch_bindings.cpp").read_text(),
        flags=re.DOTALL,
    )
    (cpu / "bindings.cpp").write_text(bindings)
    present = (name for name in _KERNELS if (cpu / f"{name}.cpp").exists())
    (cpu / "kernels.cpp").write_text("".join(f'#include "{name}.cpp"\n' for name in present))
    headers = source, torch / "include", torch / "include/torch/csrc/api/include"
    return subprocess.Popen(
        [
            *("g++", "-std=gnu++20", "-O2", "-w", "-shared", "-fPIC", "-fopenmp", "-mavx2"),
            *("-mf16c", "-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DPy_LIMITED_API=3"),
            "-DTORCH_EXTENSION_NAME=_C",
            *(f"-I{folder}" for folder in (*headers, sysconfig.get_path("include"))),
            *(cpu / "kernels.cpp", cpu / "bindings.cpp", "-o", work / "kernels.so"),
            *(f"-L{torch}/lib", "-ltorch", "-ltorch_cpu", "-lc10"),
            "-Wl,-rpath,$ORIGIN/../torch/lib",
        ]
    )


if __name__ == "__main__":
    install()
    print(f"vLLM is {FOLDER}/bin/vllm, and needs:")
    print(*(f"  export {name}={value}" for name, value in ENVIRONMENT.items()), sep="\n")
