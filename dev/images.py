"""Building images into dist/, with Docker or else with buildah. Run as `make images`."""

import contextlib
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dev import ROOT, tools, vllm_cpu
from dev.releases import source_of
from dev.shell import Unavailable, alone, note, run, step, succeeds, use_cached_tools

_LOCAL_BASE = "localhost/stagewire-base:1"  # made by dev/base-image; renumber it when that changes
_PACKAGE = ("pyproject.toml", "agent", "operator", "dev/base-image")
_ARG = re.compile(r"^ARG ([\w ]+)", re.MULTILINE)  # these are passed on from the environment
_PIP_SETTINGS = ("index-url", "extra-index-url", "find-links", "cert", "trusted-host")


@dataclass(frozen=True)
class Image:
    name: str
    dockerfile: str
    sources: tuple[str, ...]
    root: Path = ROOT  # which those paths are in

    @property
    def tag(self) -> str:
        return f"localhost/{self.name}:dev"

    @property
    def archive(self) -> Path:
        return ROOT / "dist" / f"{self.name}.tar"

    def digest(self) -> str:
        """Of everything that it is built from."""
        digest = hashlib.sha256(os.environ.get("BASE", "").encode())
        for source in (self.root / name for name in (self.dockerfile, *self.sources)):
            for path in sorted([source, *source.rglob("*")]):
                if path.is_file() and "__pycache__" not in path.parts:
                    digest.update(os.path.relpath(path, self.root).encode() + path.read_bytes())
        return digest.hexdigest()


STAGEWIRE = Image("stagewire", "Dockerfile", _PACKAGE)
EXAMPLES = Image("stagewire-examples", "examples/Dockerfile", (*_PACKAGE, "examples"))
# Of the environment that `vllm_cpu.install` makes, which must be there first.
VLLM = Image(
    "stagewire-vllm", str(ROOT / "examples/vllm/Dockerfile"), ("installed",), vllm_cpu.FOLDER
)


def released(commit: str) -> Image:
    """An earlier release's own image."""
    return Image(f"stagewire-{commit}", "Dockerfile", _PACKAGE, source_of(commit))


def docker_works() -> bool:
    return succeeds("docker", "info")


def build(image: Image) -> None:
    """Write the image's archive, unless the one that is there is current."""
    with alone("images"):
        _build(image)


def _build(image: Image) -> None:
    stamp, digest = image.archive.with_suffix(".digest"), image.digest()
    if image.archive.exists() and stamp.exists() and stamp.read_text() == digest:
        note(f"{image.tag} is up to date")
        return
    image.archive.parent.mkdir(exist_ok=True)
    stamp.unlink(missing_ok=True)
    image.archive.unlink(missing_ok=True)
    dockerfile = image.root / image.dockerfile
    options = ["--file", str(dockerfile), "--tag", image.tag]
    for name in re.findall(r"\w+", " ".join(_ARG.findall(dockerfile.read_text()))):
        if name in os.environ:
            options += ["--build-arg", f"{name}={os.environ[name]}"]
    if docker_works():
        with step(f"Building {image.tag} with Docker"):
            run("docker", "build", *options, image.root)
            run("docker", "save", "--output", image.archive, image.tag)
    else:
        _build_with_buildah(image, options)
    stamp.write_text(digest)


def _build_with_buildah(image: Image, options: list[str]) -> None:
    tools.install_system_packages(tools.FOR_BUILDAH)
    if "BASE" not in os.environ:
        if not succeeds("buildah", "inspect", "--type=image", _LOCAL_BASE):
            with step("Making a base image from Debian's packages"):
                run(ROOT / "dev/base-image", _LOCAL_BASE)
        options += ["--pull-never", "--build-arg", f"BASE={_LOCAL_BASE}"]
    with step(f"Building {image.tag} with buildah"), _host_settings() as volumes:
        run(
            "buildah",
            "--log-level=error",
            "build",
            "--isolation=chroot",
            "--layers",
            *volumes,
            *options,
            image.root,
        )
        run("buildah", "push", "--quiet", image.tag, f"docker-archive:{image.archive}:{image.tag}")


@contextlib.contextmanager
def _host_settings() -> Iterator[list[str]]:
    """Mounts with which a build finds packages as this machine does. None enters the image."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    found = dict(line.split("=", 1) for line in listing.splitlines())
    settings = {}
    for name in _PIP_SETTINGS:
        value = found.get(f":env:.{name}") or found.get(f"global.{name}", "")
        words = value.strip("'").replace("\\n", " ").split()
        # An index on this disk links to files that could be anywhere, so it is left out.
        settings[name] = " ".join(word for word in words if not word.startswith("file:"))
    settings = {name: value for name, value in settings.items() if value}
    paths = [Path("/etc/ssl/certs"), *map(Path, " ".join(settings.values()).split())]
    with tempfile.NamedTemporaryFile("w") as config:
        config.write(
            "[global]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items())
        )
        config.flush()
        mounts = {path: path for path in paths if path.is_absolute() and path.exists()}
        mounts[Path(config.name)] = Path("/etc/pip.conf")
        yield [f"--volume={source}:{target}:ro" for source, target in mounts.items()]


if __name__ == "__main__":
    use_cached_tools()
    try:
        build(STAGEWIRE)
    except (Unavailable, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot build the image: {error}")
