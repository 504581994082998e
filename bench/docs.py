"""Putting a part's figures into the docs, each set of tables where a comment names it."""

import re
from pathlib import Path

from dev import ROOT

_OPENING, _CLOSING = "<!-- The benchmark writes: {} -->\n", "<!-- End -->\n"


def rewrite(name: str, tables: str) -> None:
    opening = _OPENING.format(name)
    (page,) = (each for each in ROOT.glob("docs/*.md") if opening in each.read_text())
    before, _, rest = page.read_text().partition(opening)
    page.write_text(f"{before}{opening}\n{tables}\n{_CLOSING}{rest.partition(_CLOSING)[2]}")


def machine() -> str:
    models = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{len(models)} cores, {models[0]}" if models else "an unnamed processor"
