"""An overview as text, or as a Mermaid graph."""

import io
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table

from stagewire_operator.plugin.overview import EdgeView, Overview, PodView, RequestsView, StageView


def text(view: Overview) -> str:
    conditions = [
        f"{each.type}: {each.message}"
        if each.status == "True"
        else f"Not {each.type.lower()} ({each.reason}): {each.message}"
        for each in view.conditions
        if each.status == "True" or each.type == "Ready" or each.reason == "Stalled"
    ]
    graph = "STAGE", "EDGE", "PAYLOADS", "BYTES", "LATENCY", "BACKLOG", "BLOCKED", "POOL", "EXPIRED"
    pods = "POD", "STATE", "NODE", "AGENT", "IN", "OUT", "UNSENT", "QUEUED", "EXECUTING", "POOL", ""
    handlers = "STAGE", "REQUESTS", "TOTAL", "ERRORS", "RETRIES", "QUEUE", "HANDLER", "BATCH"
    requests = [_requests(each.name, each.requests) for each in view.stages if each.requests]
    slowest = view.bottleneck
    return "\n".join(
        [
            f"{view.namespace}/{view.name}",
            *(conditions or ["It has no status; is the operator running?"]),
            "",
            table(graph, (row for stage in view.stages for row in _branches(stage, view))),
            *([table(handlers, requests)] if requests else []),
            table(pods, (_pod(pod) for stage in view.stages for pod in stage.pods)),
            f"Bottleneck: {slowest.stage} ({slowest.reason})"
            if slowest
            else "Bottleneck: none, as no work is waiting",
        ]
    )


def mermaid(view: Overview) -> str:
    ids = {stage.name: f"s{index}" for index, stage in enumerate(view.stages)}  # `end` is a keyword
    lines = [f'{ids[s.name]}["{s.name} {s.ready_replicas}/{s.replicas}"]' for s in view.stages]
    for edge in view.edges:
        if edge.sender in ids and edge.receiver in ids:
            rates = f"{edge.payloads_per_second:,.1f}/s, {byte_count(edge.bytes_per_second)}/s"
            label = f"{rates}<br>backlog {edge.backlog}, pool {edge.pool_use:.0%}"
            arrow = "-->" if edge.state == "Connected" else "-.->"
            lines.append(f'{ids[edge.sender]} {arrow}|"{label}"| {ids[edge.receiver]}')
    if view.bottleneck:
        lines += ["classDef bottleneck stroke:#d33,stroke-width:3px"]
        lines += [f"class {ids[view.bottleneck.stage]} bottleneck"]
    return "\n    ".join(["flowchart LR", *lines])


def byte_count(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def _branches(stage: StageView, view: Overview) -> Iterator[list[str]]:
    edges = [edge for edge in view.edges if edge.sender == stage.name]
    label = f"{stage.name} {stage.ready_replicas}/{stage.replicas}"
    if not edges:
        yield [label]
    for edge in edges:
        first, last = edge is edges[0], edge is edges[-1]
        fork = ("──" if last else "─┬") if first else (" └" if last else " ├")
        yield [label * first, *_edge(fork, edge)]


def _edge(fork: str, edge: EdgeView) -> list[str]:
    return [
        f"{fork}─▶ {edge.receiver}" + f" ({edge.state})" * (edge.state != "Connected"),
        f"{edge.payloads_per_second:,.1f}/s",
        f"{byte_count(edge.bytes_per_second)}/s",
        _milliseconds(edge.mean_latency_seconds),
        str(edge.backlog),
        str(edge.blocked),
        f"{edge.pool_use:.0%}",
        str(edge.expired),
    ]


def _requests(stage: str, view: RequestsView) -> list[str]:
    return [
        stage,
        f"{view.per_second:,.1f}/s",
        *(f"{count:,}" for count in (view.total, view.errors, view.retries)),
        _milliseconds(view.mean_queue_seconds),
        _milliseconds(view.mean_handler_seconds),
        "-" if view.mean_batch_size is None else f"{view.mean_batch_size:.1f}",
    ]


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.0f} ms"


def _pod(pod: PodView) -> list[str]:
    figures = [
        f"{pod.received_per_second:,.1f}/s",
        f"{pod.sent_per_second:,.1f}/s",
        *map(str, (pod.unsent, pod.queued, pod.executing)),
        f"{pod.pool_used / max(pod.pool_budget, 1):.0%}",
    ]
    known = pod.pool_budget or not pod.note
    place = pod.name, pod.state, pod.node or "-", pod.agent_version or "-"
    return [*place, *(figure if known else "-" for figure in figures), pod.note]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(file=(out := io.StringIO()), width=1000, markup=False, emoji=False).print(table)
    return "".join(f"{line.rstrip()}\n" for line in out.getvalue().splitlines())
