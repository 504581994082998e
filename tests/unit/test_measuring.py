"""The parts of the measuring tools that decide a figure. Nothing here is timed."""

import contextlib
import dataclasses
from pathlib import Path

import pytest

from bench import compare, network, shortcuts
from dev import ROOT, releases
from dev.paths.__main__ import Function, summary
from dev.shell import Unavailable


@pytest.mark.parametrize(
    ("measure", "before", "now", "worse"),
    [
        ("get", 1.0, 1.2, True),
        ("get", 1.0, 1.05, False),
        ("get", 1.0, 0.5, False),
        ("CPU s/GB", 1.0, 1.2, True),
        ("payloads/s", 1200, 1000, True),
        ("payloads/s", 1000, 2000, False),
    ],
)
def test_a_longer_time_or_a_lower_rate_is_marked(measure, before, now, worse):
    row = compare.Row("small", (measure, "Stagewire", "4 KiB"), before, now)
    assert ("**worse**" in compare.markdown([row])) == worse


def test_each_variant_gets_its_own_samples_from_fresh_sets_without_the_warm_up(monkeypatch):
    monkeypatch.setattr(network, "link_for", lambda _: contextlib.nullcontext([]))
    name, started = ("get", "Stagewire", "case"), []

    def start(site):
        started.append(site.env["V"])
        values = iter(["warm-up", *[site.env["V"]] * 3])
        return {"case": lambda samples: samples.add(name, [next(values)])}

    found = compare.alternate(compare.Group(start), [{"V": "old"}, {"V": "new"}], Path(), 7)
    assert [samples.values[name] for samples in found] == [["old"] * 7, ["new"] * 7]
    assert sorted(started) == ["new"] * 3 + ["old"] * 3


def test_every_shortcut_names_attributes_that_exist():
    some, *_ = every = shortcuts.SHORTCUTS.values()
    shortcuts.check(dataclasses.replace(some, off=[s for each in every for s in each.off]))
    with pytest.raises(ValueError, match="no attribute 'ABSENT'"):
        shortcuts.check(dataclasses.replace(some, off=["stagewire.units:ABSENT=0"]))


def test_a_path_leaves_out_pings_and_files_that_are_seldom_called():
    calls = {
        Function("framing.py", "frame", "Loan"): 2.0,
        Function("links.py", "link_frame", "Claim"): 3.0,
        Function("links.py", "link_frame", "Ping"): 0.2,
        Function("bell.py", "Bell.ring", ""): 1.0,
        Function("credits.py", "grant", ""): 0.1,
    }
    assert summary(calls) == (
        "3 files, 6 calls, 5.0 messages (2.0 on unix sockets, 3.0 between agents), 1.0 rings"
    )


def test_an_unknown_revision_is_named():
    assert releases.checkout(None) == ROOT
    with pytest.raises(Unavailable, match="no revision 'no-such-branch'"):
        releases.checkout("no-such-branch")
