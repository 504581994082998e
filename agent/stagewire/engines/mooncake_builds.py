"""Which of Mooncake's builds to install. They all provide the same module, under several names."""

import re

_CUDA_12 = "mooncake-transfer-engine"
_CUDA_13, _NO_CUDA, _NPU = (f"{_CUDA_12}-{each}" for each in ("cuda13", "non-cuda", "npu"))
_BY_CUDA = {"12": _CUDA_12, "13": _CUDA_13}
_MISSING_LIBRARY = re.compile(r"(lib[\w+-]+)\.so\.?(\d*)\S*: cannot open")


def advice(error: str, cuda: str) -> str:
    """For an error from importing it. `cuda` is the version that torch is built for, if any."""
    fitting = _BY_CUDA.get(cuda.partition(".")[0], _NO_CUDA)
    library, version = found.groups() if (found := _MISSING_LIBRARY.search(error)) else ("", "")
    if library == "libcuda":
        return (
            "this build needs NVIDIA's driver: give the stage a GPU, or replace the package with"
            f" {_NO_CUDA}"
        )
    if library == "libcudart":
        if fitting == _BY_CUDA.get(version):
            return f"add the folder of CUDA {version}'s libraries to LD_LIBRARY_PATH"
        installed = _BY_CUDA.get(version, "it")
        other = f", or for a GPU add CUDA {version}'s runtime" if fitting == _NO_CUDA else ""
        return f"this build needs CUDA {version}: uninstall {installed}, install {fitting}{other}"
    if library:
        return f"install the system package that has {library} in the stage's image"
    for_npus = f" ({_NPU} for NPUs)" if fitting == _NO_CUDA else ""
    return f"install {fitting}{for_npus} and libibverbs in the stage's image"
