"""The code in the README and the docs."""

import re

from dev import ROOT

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def files_in(page):
    """Those of its snippets that begin by naming a file."""
    found = (re.match(r"# (\S+)\n", text) for text in snippets(page, r"\w+"))
    return {each[1]: each.string for each in found if each}
