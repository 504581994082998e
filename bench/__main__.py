"""`make bench`."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from bench import (
    capped,
    compare,
    handover,
    network,
    pages,
    plot,
    report,
    runtime,
    scale,
    shortcuts,
    small,
    transfers,
)
from bench.control import failover, fleet, propagation
from bench.graphs import measuring as graphs
from bench.pairs import METHODS, Site
from bench.payloads import pattern_file
from bench.requests import measuring as requests
from bench.samples import Samples
from bench.targets import OURS, UNCHECKED
from dev import ROOT, clusters, images, peers, releases
from dev.shell import Unavailable, note, step, use_cached_tools

OUTPUT = ROOT / "dist/bench"
_CHECKSUM = "checksum"  # a short part, which a whole run covers under cubic
_VLLM, _REQUESTS, _GRAPHS = "vllm", "requests", "graphs"
# The parts whose figures are on a page of their own, each with its module.
_APART: dict[str, tuple[Any, Path]] = {
    _REQUESTS: (requests, ROOT / "docs/request-performance.md"),
    _GRAPHS: (graphs, ROOT / "docs/graph-performance.md"),
    "capped": (capped, ROOT / "docs/capped-links.md"),
    _VLLM: (handover, ROOT / "docs/vllm-connector.md"),
}
PARTS = [
    *("cubic", "bbr", "25gbit", "pages", "small", "scale", "runtime"),
    *_APART,
    "shortcuts",
    "control",
]
_ON_A_SLOWER_LINK = [OURS, UNCHECKED, "Two sockets"]
_PAGE = ROOT / "docs/performance.md"
_MARKER = "<!-- The rest is written by the benchmark. -->\n"


@click.command()
@click.option(
    "--part", "parts", multiple=True, type=click.Choice([*PARTS, _CHECKSUM]), help="Only this part."
)
@click.option(
    "--method",
    "methods",
    multiple=True,
    type=click.Choice(list(METHODS)),
    help="Only this method, in the parts cubic and bbr.",
)
@click.option(
    "--shortcut",
    "names",
    multiple=True,
    type=click.Choice(list(shortcuts.SHORTCUTS)),
    help="Only this shortcut, in the part shortcuts.",
)
@click.option("--against", metavar="REV", help="Compare with this git revision, not with peers.")
@click.option("--rounds", default=9, type=click.IntRange(1), show_default=True)
@click.option("--docs", is_flag=True, help="Put the figures in the docs.")
def main(
    parts: list[str],
    methods: list[str],
    names: list[str],
    against: str | None,
    rounds: int,
    docs: bool,
) -> None:
    """Time Stagewire beside its peers. Exits with 1 if it misses a target."""
    if docs and (set(parts) - {*_APART} or methods or names or against):
        raise click.UsageError(f"--docs needs a whole run, or only parts of {', '.join(_APART)}")
    use_cached_tools()
    try:
        if against:
            _compare(releases.checkout(against), parts, methods, rounds)
        if not parts or set(parts) - {_CHECKSUM, "shortcuts", *_APART}:
            peers.install(peers.MOONCAKE, peers.VLLM_OMNI, *peers.NIXL)
        for part in () if network.is_inside() else _APART.keys() & (parts or PARTS):
            _APART[part][0].install()
        if not parts or "control" in parts:
            clusters.Namespaces("bench").prepare()
            images.build(images.STAGEWIRE)
    except Unavailable as reason:
        raise click.ClickException(f"cannot run the benchmark: {reason}") from None
    network.enter_namespace()
    runs: dict[str, Samples] = {}
    savings: list[compare.Row] = []
    try:
        measured = [part for part in parts or PARTS if part != "shortcuts"]
        _measure(measured, methods or list(METHODS), rounds, runs)
        if "shortcuts" in (parts or PARTS):
            savings += shortcuts.measure(names or list(shortcuts.SHORTCUTS), rounds)
    finally:  # what was measured before a failure is still worth having
        _publish(runs, savings)
    if docs and not parts:
        _rewrite(_PAGE, (OUTPUT / "results.md").read_text())
        shutil.copy(OUTPUT / "performance.svg", _PAGE.parent)
    found = list(report.figures(runs.get("cubic", Samples())))
    for part in filter(runs.__contains__, _APART):
        module, page = _APART[part]
        print(tables := module.markdown(runs[part]))
        (OUTPUT / f"{part}.md").write_text(tables)
        found += [(target, target.figure(runs[part])) for target in module.targets()]
        if docs:
            _rewrite(page, tables)
    sys.exit(not all(target.is_met(figure) for target, figure in found))


def _rewrite(page: Path, tables: str) -> None:
    page.write_text(f"{page.read_text().partition(_MARKER)[0]}{_MARKER}\n{tables}")


def _compare(before: Path, parts: list[str], methods: list[str], rounds: int) -> NoReturn:
    if others := set(parts) - set(compare.PARTS):
        raise click.UsageError(f"--against covers {', '.join(compare.PARTS)}; not {min(others)}")
    if others := {name for name in methods if not name.startswith(OURS)}:
        raise click.UsageError(f"--against covers only Stagewire's methods; not {min(others)}")
    parts = parts or (["cubic"] if methods else compare.PARTS)
    methods = methods or compare.DEFAULT_METHODS
    if "cubic" in parts and any(METHODS[name].engine == "Mooncake" for name in methods):
        peers.install(peers.MOONCAKE)
    network.enter_namespace()
    rows: list[compare.Row] = []
    try:
        rows += compare.measure(before, parts, methods, rounds)
    finally:  # the list keeps what was measured before a failure
        print(compare.markdown(rows))
    sys.exit(any(row.ratio > compare.LIMIT for row in rows))


def _measure(parts: list[str], methods: list[str], rounds: int, runs: dict[str, Samples]) -> None:
    with pattern_file() as pattern:
        for part in parts:
            link = {"bbr": "BBR", "25gbit": report.SLOWER_LINK}.get(part, "cubic")
            samples = runs.setdefault(part if part in _APART else link, Samples())
            if part == "control":
                with step("Measuring: the control plane"):
                    _control(rounds, samples)
                continue
            with step(f"Measuring: {part}"), contextlib.ExitStack() as stack:
                there = stack.enter_context(network.link_for(part))
                site = Site(there, pattern, stack)
                if part == "small":
                    small.measure(site, rounds, samples)
                elif part == "pages":
                    pages.measure(site, rounds, samples)
                elif part in _APART:
                    _APART[part][0].measure(site, rounds, samples)
                elif part == "scale":
                    scale.measure(site, rounds, samples)
                elif part == "runtime":
                    runtime.measure(site, rounds, samples)
                elif part == _CHECKSUM:
                    transfers.measure(site, [OURS, UNCHECKED], rounds, samples)
                elif part == "25gbit":
                    transfers.measure(site, _ON_A_SLOWER_LINK, rounds, samples)
                else:
                    transfers.measure(site, methods, rounds, samples)


def _control(rounds: int, samples: Samples) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    samples.recording = True
    propagation.measure(rounds, samples)
    failover.measure(-(-rounds // 3), samples)
    fleet.measure(samples)


def _publish(runs: report.Runs, savings: list[compare.Row]) -> None:
    tables = "\n".join(filter(None, [report.markdown(runs), shortcuts.markdown(savings)]))
    print(tables)
    shutil.rmtree(OUTPUT, ignore_errors=True)
    OUTPUT.mkdir(parents=True)
    (OUTPUT / "results.md").write_text(tables)
    results = report.as_json(runs) | {"shortcuts": {row.label: row.ratio for row in savings}}
    (OUTPUT / "results.json").write_text(json.dumps(results, indent=1))
    if plot.methods_in(cubic := runs.get("cubic", Samples())):
        plot.draw(cubic, OUTPUT / "performance.svg")
    note(f"The results are in {OUTPUT.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
