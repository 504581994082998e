"""`make bench`."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from bench import (
    capped,
    compare,
    delayed,
    docs,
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
from bench.awake import cores_awake
from bench.control import failover, fleet, guaranteed, propagation
from bench.graphs import measuring as graphs
from bench.omni import measuring as omni
from bench.pairs import METHODS, Site
from bench.payloads import pattern_file
from bench.requests import measuring as requests
from bench.samples import Samples
from bench.targets import OURS, UNCHECKED, Target
from dev import ROOT, clusters, images, peers, releases
from dev.shell import Unavailable, note, step, use_cached_tools

OUTPUT = ROOT / "dist/bench"
_CHECKSUM = "checksum"  # a short part, which a whole run covers under cubic
# The parts that have targets and tables of their own.
_MODULES: dict[str, Any] = {
    "capped": capped,
    "delayed": delayed,
    "pages": pages,
    "requests": requests,
    "graphs": graphs,
    "vllm": handover,
    "omni": omni,
    "guaranteed": guaranteed,
}
_LINKS = {"cubic": "cubic", "bbr": "BBR", "25gbit": "cubic at 25 Gbit/s", _CHECKSUM: "cubic"}
_AS_THEY_IDLE = {"requests", "graphs", "vllm", "guaranteed"}  # the other parts keep the cores awake
_WITH_PEERS = {"cubic", "bbr", "capped", "delayed", "pages", "small"}
_WITH_INSTALLS = {"requests", "graphs", "vllm", "omni"}
PARTS = ["cubic", "bbr", "25gbit", "small", "scale", "runtime", *_MODULES, "shortcuts", "control"]
_ON_A_SLOWER_LINK = [OURS, UNCHECKED, "Two sockets"]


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
@click.option("--docs", "to_docs", is_flag=True, help="Put the figures in the docs.")
def main(
    parts: list[str],
    methods: list[str],
    names: list[str],
    against: str | None,
    rounds: int,
    to_docs: bool,
) -> None:
    """Time Stagewire beside its peers. Exits with 1 if it misses a target."""
    if to_docs and (methods or names or against or _CHECKSUM in parts):
        raise click.UsageError("--docs needs whole parts, measured beside the peers")
    use_cached_tools()
    try:
        if against:
            _compare(releases.checkout(against), parts, methods, rounds)
        parts = parts or PARTS
        if _WITH_PEERS.intersection(parts):
            peers.install(peers.MOONCAKE, peers.VLLM_OMNI, *peers.NIXL)
        for part in () if network.is_inside() else _WITH_INSTALLS.intersection(parts):
            _MODULES[part].install()
        if {"control", "guaranteed"}.intersection(parts):
            clusters.Namespaces("bench").prepare()
            images.build(images.STAGEWIRE)
    except Unavailable as reason:
        raise click.ClickException(f"cannot run the benchmark: {reason}") from None
    network.enter_namespace()
    OUTPUT.mkdir(parents=True, exist_ok=True)
    figures = []
    with pattern_file() as pattern:
        for part in parts:
            if part == "shortcuts":
                with cores_awake():
                    rows = list(shortcuts.measure(names or list(shortcuts.SHORTCUTS), rounds))
                _publish({part: shortcuts.markdown(rows)}, to_docs)
            else:
                with step(f"Measuring: {part}"):
                    samples = _measure(part, pattern, methods or list(METHODS), rounds)
                figures += _report(part, samples, to_docs)
    note(f"The results are in {OUTPUT.relative_to(ROOT)}")
    sys.exit(not all(target.is_met(figure) for target, figure in figures))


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
        with cores_awake():
            rows += compare.measure(before, parts, methods, rounds)
    finally:  # the list keeps what was measured before a failure
        print(compare.markdown(rows))
    sys.exit(any(row.ratio > compare.LIMIT for row in rows))


def _measure(part: str, pattern: Path, methods: list[str], rounds: int) -> Samples:
    samples = Samples()
    if part == "control":
        _control(rounds, samples)
        return samples
    with contextlib.ExitStack() as stack:
        if part not in _AS_THEY_IDLE:
            stack.enter_context(cores_awake())
        site = Site(stack.enter_context(network.link_for(part)), pattern, stack)
        if part in _LINKS:
            some = {_CHECKSUM: [OURS, UNCHECKED], "25gbit": _ON_A_SLOWER_LINK}
            transfers.measure(site, some.get(part, methods), rounds, samples)
        else:
            module = (_MODULES | {"small": small, "scale": scale, "runtime": runtime})[part]
            module.measure(site, rounds, samples)
    return samples


def _control(rounds: int, samples: Samples) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    samples.recording = True
    propagation.measure(rounds, samples)
    failover.measure(-(-rounds // 3), samples)
    fleet.measure(samples)


def _report(part: str, samples: Samples, to_docs: bool) -> list[tuple[Target, float]]:
    """Returns the targets that it measured."""
    if module := _MODULES.get(part):
        figures = [(target, target.figure(samples)) for target in module.targets()]
        tables = module.markdown(samples)
    else:
        figures = [] if part in ("bbr", "25gbit") else list(report.figures(samples))
        tables = (
            report.transfers(_LINKS[part], samples) if part in _LINKS else report.others(samples)
        )
    _publish({f"{part} targets": report.targets_table(figures), part: tables}, to_docs)
    (OUTPUT / f"{part}.json").write_text(json.dumps(report.as_json(samples, figures), indent=1))
    if part == "cubic" and plot.methods_in(samples):
        plot.draw(samples, (ROOT / "docs" if to_docs else OUTPUT) / "performance.svg")
    return figures


def _publish(sections: dict[str, str], to_docs: bool) -> None:
    for name, tables in sections.items():
        if tables:
            print(tables)
            (OUTPUT / f"{name.replace(' ', '-')}.md").write_text(tables)
            if to_docs:
                docs.rewrite(name, tables)


if __name__ == "__main__":
    main()
