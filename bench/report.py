"""A run's figures as Markdown tables and as JSON."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bench.docs import machine
from bench.pairs import METHODS
from bench.payloads import CASES, LARGE, Case
from bench.samples import Samples
from bench.targets import OURS, UNCHECKED, Target, targets


def figures(samples: Samples) -> Iterator[tuple[Target, float]]:
    """Of the targets that this run measured."""
    for target in targets():
        with contextlib.suppress(KeyError):
            yield target, target.figure(samples)


def targets_table(measured: Iterable[tuple[Target, float]]) -> str:
    rows = (
        [t.what, f"{t.relation} {t.bound:g}", f"{found:.3g}", "yes" if t.is_met(found) else "no"]
        for t, found in measured
    )
    return _table([f"On {machine()}", "Target", "Measured", "Met"], rows)


def others(samples: Samples) -> str:
    return _table(["", "Case", "p50", "p99"], _others(samples))


def as_json(samples: Samples, measured: Iterable[tuple[Target, float]]) -> dict[str, Any]:
    rows = [
        dict(zip(("measure", "method", "case"), name, strict=True))
        | {"samples": len(values), "p50": samples.median(*name), "p99": samples.p99(*name)}
        for name, values in samples.values.items()
    ]
    met = [
        {"what": t.what, "target": f"{t.relation} {t.bound:g}", "found": x, "met": t.is_met(x)}
        for t, x in measured
    ]
    return {"targets": met, "measured": rows}


def transfers(link: str, samples: Samples) -> str:
    def get(method: str, case: Case) -> str:
        name = "get", method, case.name
        return f"{_time(samples.median(*name))} / {_time(samples.p99(*name))}"

    def rate(method: str, case: Case) -> str:
        return f"{case.size / samples.median('get', method, case.name) / 1e9:.3g}"

    def put_to_get(method: str, case: Case) -> str:
        waited = ("put to get", method, case.name) in samples.values
        return _time(samples.median("put to get" if waited else "put + get", method, case.name))

    def rows(cell: Callable[[str, Case], str], cases: Sequence[Case]) -> list[list[str]]:
        ran = [method for method in METHODS if ("get", method, LARGE.name) in samples.values]
        return [[method, *(cell(method, case) for case in cases)] for method in ran]

    rates = rows(rate, CASES[2:])
    for row in rates:
        row.append(f"{samples.median('CPU s/GB', row[0], LARGE.name):.2g}")
    names = ["", *(case.name for case in CASES)]
    rate_names = ["", *names[3:], f"CPU s/GB at {LARGE.name}"]
    tables = [
        section(f"`get` under {link}: p50 / p99", names, rows(get, CASES)),
        section(f"`get` under {link}: GB/s", rate_names, rates),
        section(f"`put` → `get` under {link}: p50", names, rows(put_to_get, CASES)),
        section(f"Checksums under {link}: default ÷ unchecked", names, _checksums(samples)),
    ]
    return "\n".join(filter(None, tables))


def _checksums(samples: Samples) -> Iterator[list[str]]:
    measures = {"get": "`get`: time", "put to get": "`put` → `get`: time", "CPU s/GB": "CPU"}
    for measure, label in measures.items():
        with contextlib.suppress(KeyError):
            ratios = [
                samples.median(measure, OURS, case.name)
                / samples.median(measure, UNCHECKED, case.name)
                for case in CASES
            ]
            yield [label, *(f"{ratio:.2f}" for ratio in ratios)]


def _others(samples: Samples) -> Iterator[list[str]]:
    sizes = {case.name for case in CASES}
    for name in sorted(samples.values):
        measure, method, case = name
        if case not in sizes and case != "idle":
            p50, p99 = samples.median(*name), samples.p99(*name)
            slowest = _time(p99) if _is_time(measure) else ""
            yield [f"{method}: {measure}", case, amount(measure, p50), slowest]


def amount(measure: str, value: float) -> str:
    if _is_time(measure):
        return _time(value)
    return f"{value:.3g}" if value < 1000 else f"{value:,.0f}"


def _is_time(measure: str) -> bool:
    return measure.split()[0] in ("get", "chunk", "put", "miss", "send", "new", "seconds")


def _time(seconds: float) -> str:
    if seconds < 0.0009995:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def section(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = _table(header, rows)
    return table and f"### {title}\n\n{table}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    if not (body := list(rows)):
        return ""
    lines = [header, ["---"] * len(header), *body]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
