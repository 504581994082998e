"""The GitHub workflows, and what a release is made of."""

import subprocess

import pytest
import yaml

from dev import ROOT, tools
from dev.package import package
from dev.shell import use_cached_tools
from stagewire import __version__

WORKFLOWS = sorted(ROOT.glob(".github/workflows/*"))


@pytest.mark.timeout(600)
def test_actionlint_accepts_the_workflows_and_their_scripts(tmp_path):
    use_cached_tools()
    tools.install_from_conda(actionlint="actionlint", shellcheck="shellcheck")
    subprocess.run(["actionlint", *WORKFLOWS], check=True)
    (unquoted := tmp_path / "test.yaml").write_text(
        WORKFLOWS[0].read_text().replace('"$TAG"', "$TAG")
    )
    assert subprocess.run(["actionlint", unquoted], capture_output=True).returncode == 1


def test_only_a_pushed_tag_publishes():
    workflow = yaml.safe_load((ROOT / ".github/workflows/release.yaml").read_text())
    assert workflow[True]["push"] == {"tags": ["v*"]}  # YAML reads `on` as true
    steps = [step for job in workflow["jobs"].values() for step in job["steps"]]
    words = "login", "push", "gh release"
    publishing = [step for step in steps if any(word in step.get("run", "") for word in words)]
    assert [step["if"] for step in publishing] == ["github.event_name == 'push'"]


@pytest.mark.timeout(600)
def test_a_releases_chart_names_its_own_image(tmp_path):
    package("example.com/team/stagewire", f"v{__version__}", tmp_path)
    chart, wheel = f"stagewire-{__version__}.tgz", f"stagewire-{__version__}-py3-none-any.whl"
    assert {path.name for path in tmp_path.iterdir()} == {chart, wheel}
    rendered = subprocess.check_output(["helm", "template", tmp_path / chart], text=True)
    assert f"example.com/team/stagewire:{__version__}" in rendered
    assert "localhost/stagewire" not in rendered


@pytest.mark.parametrize(
    ("repository", "tag", "message"),
    [
        ("", "", "REPOSITORY is ''"),
        ("example.com/Team/stagewire", "", "in lower case"),
        ("example.com/stagewire:1", "", "with no tag"),
        ("example.com/stagewire", "v0.0.1", "the tag is v0.0.1, but"),
    ],
)
def test_a_wrong_repository_or_tag_is_refused(tmp_path, repository, tag, message):
    with pytest.raises(ValueError, match=message):
        package(repository, tag, tmp_path)
