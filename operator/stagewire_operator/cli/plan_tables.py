"""What `stagewire check` prints: the planner's answer for an empty cluster."""

import sys

from rich.console import Console
from rich.table import Table

from stagewire.pool.layout import pool_size
from stagewire.units import format_size
from stagewire_operator.api.quantities import parse_quantity
from stagewire_operator.api.spec import Pipeline, Stage
from stagewire_operator.cluster.fitting import Admitted, agent_resources, qos_of
from stagewire_operator.plan.pods import child_name, first_pods
from stagewire_operator.plan.rollout import has_outages
from stagewire_operator.plan.sizing import memory_request
from stagewire_operator.plan.views import describe_engine_pool, describe_ports
from stagewire_operator.plan.world import PodPlan


def print_plan(pipeline: Pipeline, is_offline: bool = True) -> None:
    spec = pipeline.spec
    pods = first_pods(pipeline)
    stages = _table("STAGE", "REPLICAS", "POOL", "AGENT MEMORY", "PORTS", "SERVICE")
    for stage in spec.stages:
        pod = pods[stage.name]
        stages.add_row(
            stage.name,
            _replicas(stage),
            format_size(pool_size(pod.agent.edges)),
            format_size(_agent_memory(pipeline, stage, pod)),
            describe_ports(pod),
            child_name(pipeline.name, stage.name) if stage.ports else "-",
        )

    budgets = {
        (name, e.role, e.stage): e.stated_budget for name, p in pods.items() for e in p.agent.edges
    }
    edges = _table(
        "EDGE", "PAYLOAD SIZE", "IN FLIGHT", "SENDER BUDGET", "RECEIVER BUDGET", "TTL", "ENGINE"
    )
    for edge in spec.edges:
        edges.add_row(
            str(edge),
            str(edge.payload_size),
            str(edge.in_flight),
            format_size(budgets[edge.sender, "sender", edge.receiver]),
            format_size(budgets[edge.receiver, "receiver", edge.sender]),
            edge.ttl,
            edge.engine,
        )

    console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 1000)
    console.print(f"StagePipeline {pipeline.name} is valid. Pool and memory are for each pod.\n")
    console.print(stages)
    if spec.edges:
        console.print()
        console.print(edges)
    for name, pod in pods.items():
        if pool := describe_engine_pool(pod):
            console.print(f"\nStage {name}'s own containers also need {pool}, for engines.")
    if unsized := [s.name for s in spec.stages if qos_of(s.template["spec"]) == "BestEffort"]:
        console.print(
            f"\nNo CPU or memory is requested for {', '.join(unsized)}, so none is for their"
            " agents, and the scheduler does not count their pools."
        )
    if has_outages(pipeline):
        console.print(
            "\nWith maxSurge: 0, an edit causes an outage if it replaces a stage's only replica,"
            " or under Lockstep. An edit to several stages replaces every stage but a shared entry."
        )
    if any(pod.host_network for pod in pods.values()):
        console.print("\nWith hostNetwork each pod gets other ports; these are an example.")
    console.print()
    if is_offline:
        console.print("Kubernetes checks the rest of each pod template; --server asks it to.")


def _agent_memory(pipeline: Pipeline, stage: Stage, pod: PodPlan) -> int:
    """What it requests, or else what it needs. Raises InvalidSpec."""
    settings = [pipeline.spec.agent] if pipeline.spec.agent else []
    found = agent_resources(pod.agent.edges, Admitted(stage.template["spec"], ""), settings)
    request = parse_quantity(found.get("requests", {}).get("memory"))
    return int(request) or memory_request(pod.agent.edges)


def _replicas(stage: Stage) -> str:
    limits, size = stage.autoscale, stage.pods_per_replica
    count = f"{limits.min} to {limits.max}" if limits else str(stage.replicas)
    return f"{count} of {size} pods" if size > 1 else count


def _table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table
