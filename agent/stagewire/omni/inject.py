"""Copies the client to a volume, for an image that has no Stagewire.

python -m stagewire.omni.inject FOLDER
"""

import inspect
import shutil
import sys
from importlib import import_module
from pathlib import Path

from stagewire.codec.checksum import LIBRARY
from stagewire.version import __version__

_PACKAGE = Path(__file__).parents[1]
_GROUPS = "vllm_omni.general_plugins", "vllm.general_plugins"


def inject(folder: Path) -> None:
    def copy(source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)

    for source in _PACKAGE.rglob("*.py"):
        copy(source, folder / _PACKAGE.name / source.relative_to(_PACKAGE))
    xxh3 = Path(inspect.getfile(import_module("xxhash._xxhash")))
    copy(xxh3, folder / Path(LIBRARY).relative_to(_PACKAGE.parent))
    copy(Path(__file__).with_name("sitecustomize.py"), folder / "sitecustomize.py")
    info = folder / f"stagewire-{__version__}.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: stagewire\nVersion: {__version__}\n"
    )
    entries = (f"[{group}]\nstagewire = stagewire.omni:register\n" for group in _GROUPS)
    (info / "entry_points.txt").write_text("\n".join(entries))


if __name__ == "__main__":
    inject(Path(sys.argv[1]))
