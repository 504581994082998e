"""Installing the programs that images and clusters need, if they are missing."""

import hashlib
import io
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

from dev import CACHE
from dev.shell import Unavailable, alone, run, step, succeeds, use_cached_tools

KUBERNETES = "1.34.3"

# Debian's packages, by a file that shows each to be there.
FOR_BUILDAH = {"buildah": "buildah", "mmdebstrap": "mmdebstrap"}
FOR_NAMESPACES = FOR_BUILDAH | {
    "containerd": "containerd",
    "runc": "runc",
    "/usr/lib/cni/bridge": "containernetworking-plugins",
    "iptables": "iptables",
    "nft": "nftables",
    "conntrack": "conntrack",
    "catatonit": "catatonit",
    "ip": "iproute2",
    "sysctl": "procps",
    "openssl": "openssl",
    "curl": "curl",
}
_FROM_CONDA = [
    *(f"kubernetes-{part}={KUBERNETES}" for part in ("server", "node", "client")),
    "kubernetes-helm",
    "etcd",
    "coredns",
]
# The makers' own releases, with the suffix of each one's checksum file.
_RELEASES = {
    "kubectl": (f"https://dl.k8s.io/release/v{KUBERNETES}/bin/{{os}}/{{arch}}/kubectl", ".sha256"),
    "helm": ("https://get.helm.sh/helm-v3.19.0-{os}-{arch}.tar.gz", ".sha256sum"),
    "kind": (
        "https://github.com/kubernetes-sigs/kind/releases/download/v0.30.0/kind-{os}-{arch}",
        ".sha256sum",
    ),
}


def install_system_packages(needed: dict[str, str]) -> None:
    missing = [package for program, package in needed.items() if not shutil.which(program)]
    if not missing:
        return
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        packages = " ".join(missing)
        raise Unavailable(f"it needs system packages; on Debian, `sudo apt-get install {packages}`")
    with step(f"Installing {', '.join(missing)} with apt-get"):
        run("apt-get", "update", "-qq")
        env = {"DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "install", "-qq", "-y", "--no-install-recommends", *missing, env=env)


def install_kubernetes() -> None:
    """The servers as well as the clients, from conda-forge."""
    prefix = CACHE / "tools"
    done = prefix / "installed"
    if done.exists() and done.read_text().split() == _FROM_CONDA:
        return
    _create_with_conda(prefix, f"Kubernetes {KUBERNETES} and Helm", _FROM_CONDA)
    done.write_text("\n".join(_FROM_CONDA))


def install_from_conda(**packages: str) -> None:
    """Each program that is missing, from the package that is given for it."""
    for program, package in packages.items():
        with alone(program):
            if not shutil.which(program):
                _create_with_conda(prefix := CACHE / "programs" / program, program, [package])
                (link := CACHE / "downloads" / program).parent.mkdir(exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(prefix / "bin" / program)


def _create_with_conda(prefix: Path, what: str, packages: list[str]) -> None:
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if conda is None:
        raise Unavailable(f"it needs {what}; install micromamba, mamba or conda, which fetch it")
    with step(f"Installing {what} from conda-forge"):
        shutil.rmtree(prefix, ignore_errors=True)
        channel = ["--override-channels", "-c", "conda-forge"]
        try:
            run(conda, "create", "-q", "-y", "-p", prefix, *channel, *packages)
        except subprocess.CalledProcessError:
            raise Unavailable(f"it needs {what}; let {conda} reach conda-forge") from None


def install_promtool() -> None:
    """Taken out of Debian's package, which if it were installed would start a server."""
    if shutil.which("promtool"):
        return
    with step("Fetching promtool"), tempfile.TemporaryDirectory() as folder:
        fetch = "apt-get download -qq promtool || apt-get download -qq prometheus"
        if not succeeds("sh", "-c", f"cd {folder} && ({fetch}) && dpkg-deb -x *.deb ."):
            raise Unavailable("it needs promtool; install Prometheus, which has it")
        (CACHE / "downloads").mkdir(parents=True, exist_ok=True)
        shutil.move(f"{folder}/usr/bin/promtool", CACHE / "downloads")


def install_kind() -> None:
    arch = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    for program, (url, checksum_suffix) in _RELEASES.items():
        if not shutil.which(program):
            with step(f"Downloading {program}"):
                release = url.format(os=sys.platform, arch=arch)
                download(release, release + checksum_suffix, CACHE / "downloads" / program)


def download(url: str, checksum_url: str, target: Path) -> None:
    """Save a program, which may come in a tarball, once its SHA-256 has been checked."""
    data = _fetch(url)
    if [hashlib.sha256(data).hexdigest().encode()] != _fetch(checksum_url).split()[:1]:
        raise Unavailable(f"{url} does not match its checksum")
    if url.endswith(".tar.gz"):
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            member = next(m for m in archive if m.isfile() and Path(m.name).name == target.name)
            data = (archive.extractfile(member) or io.BytesIO()).read()
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(data)
    target.chmod(0o755)


def _fetch(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=120) as response:
            return bytes(response.read())
    except OSError as error:
        raise Unavailable(f"cannot download {url}: {error}") from None


if __name__ == "__main__":
    use_cached_tools()
    install_system_packages(FOR_NAMESPACES)
