"""What the docs point at exists: pages, headings, source files and functions."""

import ast
import re

import pytest

from dev import ROOT
from tests.docs import PAGES

PACKAGES = ROOT / "agent/stagewire", ROOT / "operator/stagewire_operator"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def sources(name):
    return [folder / name for folder in (*PACKAGES, ROOT) if (folder / name).exists()]


def definitions(path):
    for node in ast.parse(path.read_text()).body:
        if name := getattr(node, "name", None):
            yield name
            yield from (f"{name}.{each.name}" for each in node.body if hasattr(each, "name"))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_and_source_files_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    assert [name for name in re.findall(r"`(\w+/[\w/]+\.py)`", text) if not sources(name)] == []


def test_the_code_paths_name_functions_of_their_files():
    text = (ROOT / "docs/paths.md").read_text()
    rows = re.findall(r"^\| `(\S+\.py)` \|([^|]+)\|", text, re.MULTILINE)
    assert rows
    for file, cell in rows:
        (path,) = sources(file)
        assert set(re.findall(r"`(.+?)`", cell)) <= set(definitions(path)), file
