"""The code in the README and the docs."""

import re

from dev import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def tutorial_files():
    """Those of its snippets that begin by naming a file."""
    found = (re.match(r"# (\S+)\n", text) for text in snippets(ROOT / "docs/tutorial.md", r"\w+"))
    return {each[1]: each.string for each in found if each}
