"""`kubectl stagewire rollout`. Each command reads the kept revisions, or edits the pipeline."""

import math
import re
import sys
import time
from collections.abc import Sequence

import click
import msgspec
import yaml

from stagewire_operator.api import PROMOTED_ANNOTATION
from stagewire_operator.api.quantities import DURATION_PATTERN, parse_duration
from stagewire_operator.api.status import CanaryStatus
from stagewire_operator.plan.revisions import promotion
from stagewire_operator.plan.world import Revision
from stagewire_operator.plugin import history as kept
from stagewire_operator.plugin.drawing import table
from stagewire_operator.plugin.kubectl import Kubectl
from stagewire_operator.plugin.options import kubectl_options, with_kubectl
from stagewire_operator.plugin.overview import Resource

_LOOK_SECONDS, _OBSERVING_SECONDS = 1.0, 10.0
_AT_REST = {"Settled", "Canary", "Paused", "Suspended"}


@click.group()
@kubectl_options
def rollout() -> None:
    """Follow, hold, promote or undo a rollout."""


def _seconds(_: click.Context, __: click.Parameter, value: str) -> float:
    if value != "0" and not re.fullmatch(DURATION_PATTERN, value):
        raise click.BadParameter("give a duration with a unit, such as 90s or 5m")
    return parse_duration(value + "s" * (value == "0")) or math.inf


@rollout.command(short_help="Wait for a rollout to end.")
@click.argument("name")
@click.option("-w", "--watch", type=bool, default=True, is_flag=False, flag_value=True)
@click.option("--timeout", default="0s", callback=_seconds, help="Such as 5m. [default: none]")
@with_kubectl
def status(kubectl: Kubectl, name: str, watch: bool, timeout: float) -> None:
    """Wait until the rollout is complete, paused, or held as a canary, which is then compared.

    Exits with 1 if the time runs out first. With --watch=false it only shows the state.
    """
    deadline, said = time.monotonic() + timeout, ""
    while True:
        pipeline = kubectl.pipeline(name)
        reason, message = _progress(pipeline, kubectl.revisions(pipeline))
        if said != (said := f"{reason}: {message}"):
            click.echo(said)
        if reason in _AT_REST or not watch:
            break
        if reason == "InvalidSpec":
            sys.exit(1)
        if time.monotonic() >= deadline:
            raise click.ClickException(f"the rollout of {name} did not end in time")
        time.sleep(_LOOK_SECONDS)
    if canary := pipeline.status.canary:
        click.echo(_comparison(canary).rstrip())


@rollout.command(short_help="List the kept revisions.")
@click.argument("name")
@click.option("--revision", "number", type=int, help="Print this revision's spec.")
@with_kubectl
def history(kubectl: Kubectl, name: str, number: int | None) -> None:
    """List the kept revisions, with what each one changed."""
    pipeline = kubectl.pipeline(name)
    revisions = kubectl.revisions(pipeline)
    if number is not None:
        built = _numbered(revisions, number, "--revision").pipeline
        spec = msgspec.to_builtins(built.written or built.spec)
        click.echo(yaml.safe_dump({"spec": spec}, sort_keys=False), nl=False)
        return
    canary, current = pipeline.status.canary, pipeline.status.revision
    roles = (
        {canary.stable_revision: "stable", current: "canary"} if canary else {current: "current"}
    )
    roles = dict.fromkeys(kept.abandoned(revisions), "abandoned") | roles
    rows = [
        (str(each.number), roles.get(each.number, ""), kept.changes(before, each))
        for before, each in zip([None, *revisions], revisions, strict=False)
    ]
    click.echo(table(("REVISION", "ROLE", "CHANGE"), rows).rstrip())


@rollout.command(short_help="Roll out an earlier revision.")
@click.argument("name")
@click.option(
    "--to-revision", "number", default=0, help="By default, the last that served with other pods."
)
@with_kubectl
def undo(kubectl: Kubectl, name: str, number: int) -> None:
    """Put an earlier revision's spec back, with the replica counts of now. It ends a pause."""
    pipeline, revisions = _observed(kubectl, name)
    target = _numbered(revisions, number, "--to-revision") if number else None
    if not pipeline.status.stages or kept.holds_an_edit(pipeline, revisions):
        target = target or revisions[-1]  # the latest edit has become no revision
    if not (target := target or kept.previous(pipeline, revisions)):
        raise click.ClickException(f"{name} has no earlier revision that served; see its history")
    kubectl.patch(name, "json", kept.undo_patch(pipeline, target, revisions[-1]))
    click.echo(f"stagepipeline/{name}: returning to revision {target.number}")


@rollout.command()
@click.argument("name")
@with_kubectl
def pause(kubectl: Kubectl, name: str) -> None:
    """Hold the rollout where it is, and begin no other."""
    kubectl.patch(name, "merge", {"spec": {"rollout": {"paused": True}}})
    click.echo(f"stagepipeline/{name}: paused")


@rollout.command()
@click.argument("name")
@with_kubectl
def resume(kubectl: Kubectl, name: str) -> None:
    """End a pause."""
    kubectl.patch(name, "merge", {"spec": {"rollout": {"paused": None}}})
    click.echo(f"stagepipeline/{name}: resumed")


@rollout.command()
@click.argument("name")
@with_kubectl
def promote(kubectl: Kubectl, name: str) -> None:
    """Roll the canary's revision out in full."""
    pipeline, revisions = _with_canary(kubectl, name)
    metadata = {"annotations": {PROMOTED_ANNOTATION: promotion(revisions[-1], revisions[-1])}}
    kubectl.patch(name, "merge", {"metadata": metadata, "spec": {"rollout": {"paused": None}}})
    click.echo(f"stagepipeline/{name}: promoting revision {pipeline.status.revision}")


@rollout.command()
@click.argument("name")
@with_kubectl
def abort(kubectl: Kubectl, name: str) -> None:
    """Remove the canary, and put the stable revision's spec back."""
    pipeline, revisions = _with_canary(kubectl, name)
    stable = kept.previous(pipeline, revisions)
    assert stable is not None
    kubectl.patch(name, "json", kept.undo_patch(pipeline, stable, revisions[-1]))
    click.echo(f"stagepipeline/{name}: returning to revision {stable.number}")


def _observed(kubectl: Kubectl, name: str) -> tuple[Resource, list[Revision]]:
    """Once the operator has seen the latest edit, or it is not clear what to go back from."""
    deadline = time.monotonic() + _OBSERVING_SECONDS
    while True:
        pipeline = kubectl.pipeline(name)
        revisions = kubectl.revisions(pipeline)
        if revisions and kept.is_observed(pipeline, revisions):
            return pipeline, revisions
        if time.monotonic() >= deadline:
            raise click.ClickException(f"the operator has not seen the last edit to {name} yet")
        time.sleep(_LOOK_SECONDS / 4)


def _with_canary(kubectl: Kubectl, name: str) -> tuple[Resource, list[Revision]]:
    pipeline, revisions = _observed(kubectl, name)
    if not pipeline.status.canary:
        raise click.ClickException(f"{name} has no canary")
    return pipeline, revisions


def _numbered(revisions: Sequence[Revision], number: int, option: str) -> Revision:
    if found := next((each for each in revisions if each.number == number), None):
        return found
    numbers = ", ".join(str(each.number) for each in revisions) or "none"
    raise click.BadParameter(
        f"revision {number} is not kept; those are {numbers}", param_hint=option
    )


def _progress(pipeline: Resource, revisions: Sequence[Revision]) -> tuple[str, str]:
    found = (each for each in pipeline.status.conditions if each.type == "Progressing")
    if (condition := next(found, None)) and kept.is_observed(pipeline, revisions):
        return condition.reason, condition.message
    return "Waiting", "the operator has not seen the last edit yet"


def _comparison(canary: CanaryStatus) -> str:
    rows = [
        (stage.name, role, *map(str, msgspec.structs.astuple(each)))
        for stage in canary.stages
        for role, each in (("stable", stage.stable), ("canary", stage.canary))
    ]
    if not rows:
        return "No handler of a Stage has finished a request since the canary began."
    counts = "REQUESTS", "ERRORS", "CANCELLED", "UNFINISHED"
    return table(("STAGE", "REVISION", *counts, "MEAN", "P95 WITHIN"), rows)
