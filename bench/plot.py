"""The picture in the docs: `get` over the network, under cubic."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.pairs import METHODS
from bench.payloads import LARGE, MEDIUM, SMALL
from bench.samples import Samples


def methods_in(samples: Samples) -> list[str]:
    return [
        name
        for name, method in METHODS.items()
        if ("get", name, LARGE.name) in samples.values
        if not method.one_host and "sameNode" not in method.transport
    ]


def draw(samples: Samples, path: Path) -> None:
    methods = methods_in(samples)
    colours = ["#1f6feb" if name.startswith("Stagewire") else "#8b949e" for name in methods]
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, case in zip(figure.subplots(1, 3, sharey=True), (LARGE, MEDIUM, SMALL), strict=True):
        seconds = [samples.median("get", name, case.name) for name in methods]
        if case is SMALL:
            values, unit = [each * 1e6 for each in seconds], "µs, less is better"
        else:
            values, unit = [case.size / each / 1e9 for each in seconds], "GB/s, more is better"
        axes.bar_label(axes.barh(methods, values, color=colours), fmt="%.3g", padding=3)
        axes.set(title=f"{case.name} ({unit})", xticks=[], ylim=(len(methods) - 0.5, -0.5))
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "stagewire"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
