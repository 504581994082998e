import hashlib
import tarfile

import pytest

from dev.shell import Unavailable
from dev.tools import download


def test_a_download_is_unpacked_only_if_it_matches_its_checksum(tmp_path):
    (tmp_path / "program").write_text("contents")
    archive, checksum, target = tmp_path / "r.tar.gz", tmp_path / "sum", tmp_path / "bin/helm"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(tmp_path / "program", "linux-amd64/helm")
    checksum.write_text("0" * 64)
    with pytest.raises(Unavailable, match="checksum"):
        download(archive.as_uri(), checksum.as_uri(), target)
    assert not target.exists()
    checksum.write_text(f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  r.tar.gz\n")
    download(archive.as_uri(), checksum.as_uri(), target)
    assert target.read_text() == "contents"
