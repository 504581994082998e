"""`make bench`."""

import contextlib
import json
import shutil
import subprocess
import sys

import click

from bench import network, plot, report, runtime, scale, small, transfers
from bench.control import failover, fleet, propagation
from bench.pairs import METHODS, Site
from bench.payloads import pattern_file
from bench.samples import Samples
from bench.targets import OURS, UNCHECKED
from dev import ROOT, clusters, images, peers
from dev.shell import Unavailable, note, step, use_cached_tools

OUTPUT = ROOT / "dist/bench"
_CHECKSUM = "checksum"  # a short part, which a whole run covers under cubic
PARTS = ["cubic", "bbr", "25gbit", "small", "scale", "runtime", "control"]
_ON_A_SLOWER_LINK = [OURS, UNCHECKED, "Two sockets"]
_PAGE, _MARKER = ROOT / "docs/performance.md", "<!-- The rest is written by the benchmark. -->\n"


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
@click.option("--rounds", default=9, type=click.IntRange(1), show_default=True)
@click.option("--docs", is_flag=True, help="Put the figures in docs/performance.md.")
def main(parts: list[str], methods: list[str], rounds: int, docs: bool) -> None:
    """Time Stagewire beside its peers. Exits with 1 if it misses a target."""
    if docs and (parts or methods):
        raise click.UsageError("--docs needs a whole run")
    use_cached_tools()
    try:
        if set(parts) != {_CHECKSUM}:
            peers.install(peers.MOONCAKE, peers.VLLM_OMNI, *peers.NIXL)
        if not parts or "control" in parts:
            clusters.Namespaces("bench").prepare()
            images.build(images.STAGEWIRE)
    except Unavailable as reason:
        raise click.ClickException(f"cannot run the benchmark: {reason}") from None
    network.enter_namespace()
    runs: dict[str, Samples] = {}
    try:
        _measure(parts or PARTS, methods or list(METHODS), rounds, runs)
    finally:  # what was measured before a failure is still worth having
        _publish(runs)
    if docs:
        tables = (OUTPUT / "results.md").read_text()
        _PAGE.write_text(f"{_PAGE.read_text().partition(_MARKER)[0]}{_MARKER}\n{tables}")
        shutil.copy(OUTPUT / "performance.svg", _PAGE.parent)
    found = report.figures(runs.get("cubic", Samples()))
    sys.exit(not all(target.is_met(figure) for target, figure in found))


def _measure(parts: list[str], methods: list[str], rounds: int, runs: dict[str, Samples]) -> None:
    with pattern_file() as pattern:
        for part in parts:
            link = {"bbr": "BBR", "25gbit": report.SLOWER_LINK}.get(part, "cubic")
            samples = runs.setdefault(link, Samples())
            if part == "control":
                with step("Measuring: the control plane"):
                    _control(rounds, samples)
                continue
            settings = "bbr" if part == "bbr" else "cubic", part if part == "25gbit" else None
            with step(f"Measuring: {part}"), contextlib.ExitStack() as stack:
                there = stack.enter_context(network.sender_namespace(*settings))
                site = Site(there, pattern, stack)
                if part == "small":
                    small.measure(site, rounds, samples)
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


def _publish(runs: report.Runs) -> None:
    tables = report.markdown(runs)
    print(tables)
    shutil.rmtree(OUTPUT, ignore_errors=True)
    OUTPUT.mkdir(parents=True)
    (OUTPUT / "results.md").write_text(tables)
    (OUTPUT / "results.json").write_text(json.dumps(report.as_json(runs), indent=1))
    if plot.methods_in(cubic := runs.get("cubic", Samples())):
        plot.draw(cubic, OUTPUT / "performance.svg")
    note(f"The results are in {OUTPUT.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
