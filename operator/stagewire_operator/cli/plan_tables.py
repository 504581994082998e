"""What `stagewire check` prints: the planner's answer for an empty cluster."""

import sys

from rich.console import Console
from rich.table import Table

from stagewire.pool.layout import pool_size
from stagewire.units import format_size
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.plan.planner import child_name, plan
from stagewire_operator.plan.sizing import memory_request
from stagewire_operator.plan.status import describe_ports
from stagewire_operator.plan.world import Scale, World


def print_plan(pipeline: Pipeline) -> None:
    spec = pipeline.spec
    one_of_each = World(now=0.0, stages={stage.name: Scale("", 1) for stage in spec.stages})
    pods = {pod.stage: pod for pod in plan(pipeline, one_of_each).create}

    stages = _table("STAGE", "REPLICAS", "POOL", "AGENT MEMORY", "PORTS", "SERVICE")
    for stage in spec.stages:
        pod = pods[stage.name]
        stages.add_row(
            stage.name,
            str(stage.replicas),
            format_size(pool_size(pod.agent.edges)),
            format_size(memory_request(pod.agent.edges)),
            describe_ports(pod),
            child_name(pipeline.name, stage.name) if stage.ports else "-",
        )

    budgets = {(name, e.role, e.stage): e.budget for name, p in pods.items() for e in p.agent.edges}
    edges = _table("EDGE", "PAYLOAD SIZE", "IN FLIGHT", "SENDER BUDGET", "RECEIVER BUDGET", "TTL")
    for edge in spec.edges:
        edges.add_row(
            str(edge),
            str(edge.payload_size),
            str(edge.in_flight),
            format_size(budgets[edge.sender, "sender", edge.receiver]),
            format_size(budgets[edge.receiver, "receiver", edge.sender]),
            edge.ttl,
        )

    console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 1000)
    console.print(f"StagePipeline {pipeline.name} is valid. Pool and memory are for each pod.\n")
    console.print(stages)
    if spec.edges:
        console.print()
        console.print(edges)
    console.print(
        "\nKubernetes checks the rest of each pod template: a misspelt field there shows in"
        " `kubectl describe`."
    )


def _table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table
