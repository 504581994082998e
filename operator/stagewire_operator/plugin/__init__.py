"""The `kubectl stagewire` command."""

import itertools
import signal
import sys
import time
from datetime import UTC, datetime

import click
import msgspec

from stagewire.protocol import MAX_KEY_BYTES
from stagewire_operator.api import RENEWAL_ANNOTATION, RESTART_PREFIX
from stagewire_operator.plugin import drawing, measuring, tracing
from stagewire_operator.plugin.kubectl import Kubectl, KubectlFailed
from stagewire_operator.plugin.options import kubectl_options, with_kubectl
from stagewire_operator.plugin.output import write_any_text
from stagewire_operator.plugin.overview import Resource, overview
from stagewire_operator.plugin.rollout import rollout
from stagewire_operator.plugin.sampling import sampler

_SAMPLE_SECONDS = 2.0


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="stagewire")
@kubectl_options
def main() -> None:
    """Look into a running StagePipeline, steer its rollouts, or renew its Secret."""
    write_any_text()
    if sys.platform != "win32":
        for signum in (signal.SIGTERM, signal.SIGHUP):  # so that `kubectl proxy` ends with us
            signal.signal(signum, lambda number, _: sys.exit(128 + number))


main.add_command(rollout)


@main.command(short_help="Draw a pipeline, and name its bottleneck.")
@click.argument("name")
@click.option("-w", "--watch", is_flag=True, help="Draw it again every two seconds.")
@click.option("-o", "--output", type=click.Choice(["json", "mermaid"]), help="In place of text.")
@with_kubectl
def status(kubectl: Kubectl, name: str, watch: bool, output: str | None) -> None:
    """Draw the pipeline with its throughput, backlog and pool use, and name the bottleneck."""
    pipeline = kubectl.pipeline(name)
    with sampler(kubectl) as sample:
        after = sample(pipeline)
        for _ in itertools.count() if watch else [0]:
            time.sleep(_SAMPLE_SECONDS)
            try:
                pipeline = kubectl.pipeline(name)
            except KubectlFailed as error:
                if not watch:
                    raise
                click.echo(error, err=True)
                continue
            before, after = after, sample(pipeline)
            view = overview(pipeline, before, after)
            if output == "json":
                line = msgspec.json.encode(view)
                click.echo(line if watch else msgspec.json.format(line))
            elif output == "mermaid":
                click.echo(drawing.mermaid(view))
            else:
                if watch:
                    click.clear()
                click.echo(drawing.text(view))


@main.command(short_help="Find a payload by its key.")
@click.argument("name")
@click.argument("key")
@with_kubectl
def trace(kubectl: Kubectl, name: str, key: str) -> None:
    """Find KEY: who holds it, since when, who waits for it, or what became of it.

    Exits with 1 if no agent knows of it.
    """
    if len(key.encode(errors="replace")) > MAX_KEY_BYTES:
        raise click.BadParameter(f"a key has at most {MAX_KEY_BYTES} bytes", param_hint="KEY")
    kubectl.pipeline(name)
    traces = kubectl.trace(name, key)
    lines = tracing.timeline(traces, time.time())
    click.echo("\n".join(lines) if lines else tracing.UNKNOWN.format(key=key))
    for answer in traces:
        if answer.failure:
            click.echo(f"{answer.pod} could not be asked: {answer.failure}", err=True)
    sys.exit(0 if lines else 1)


@main.command(short_help="Time payloads between two pods.")
@click.argument("name")
@click.argument("sender")
@click.argument("receiver")
@click.option("--seconds", default=10.0, type=click.FloatRange(0, 3600), show_default=True)
@with_kubectl
def measure(kubectl: Kubectl, name: str, sender: str, receiver: str, seconds: float) -> None:
    """Time small and large payloads on the edge from SENDER to RECEIVER.

    Each is a pod, or a stage for its first pod. The payloads go through the pods' own agents, one
    at a time, and share the link with the pipeline's.
    """
    pipeline = kubectl.pipeline(name)
    source, from_pod = _find_pod(pipeline, sender, "SENDER")
    target, to_pod = _find_pod(pipeline, receiver, "RECEIVER")
    click.echo(f"{source} -> {target}, from {from_pod} to {to_pod}")
    sending = kubectl.in_agent(from_pod, "probe-to", target)
    for line in measuring.measure(sending, kubectl.in_agent(to_pod, "probe-from", source), seconds):
        click.echo(line)


def _find_pod(pipeline: Resource, name: str, argument: str) -> tuple[str, str]:
    """Its stage, and its name."""
    pods = [(s.name, pod.name) for s in pipeline.status.stages for pod in s.pods if pod.host]
    if found := next((each for each in pods if name in each), None):
        return found
    running = ", ".join(dict.fromkeys(stage for stage, _ in pods)) or "none"
    message = f"{name!r} is no running pod, nor a stage that has one; those stages are: {running}"
    raise click.BadParameter(message, param_hint=argument)


@main.command()
@click.argument("name")
@click.argument("stages", nargs=-1)
@with_kubectl
def restart(kubectl: Kubectl, name: str, stages: list[str]) -> None:
    """Replace the pods of STAGES, or of all, in a rollout.

    Restarting all also moves the agents to the chart's image, unless spec.agent.image is set.
    """
    known = [stage.name for stage in kubectl.pipeline(name).spec.stages]
    if unknown := [stage for stage in stages if stage not in known]:
        message = f"{name} has no stage {unknown[0]!r}, only {', '.join(known)}"
        raise click.BadParameter(message, param_hint="STAGES")
    _annotate_now(kubectl, name, [f"{RESTART_PREFIX}{stage}" for stage in stages or known])
    click.echo(f"stagepipeline/{name}: restarting {', '.join(stages or known)}")


@main.command(short_help="Give a pipeline a new Secret.")
@click.argument("name")
@with_kubectl
def renew_secret(kubectl: Kubectl, name: str) -> None:
    """Replace the Secret and its certificate, and with them every pod, in a rollout.

    The old Secret is deleted when the last pod that uses it has gone.
    """
    kubectl.pipeline(name)
    users = kubectl.secret_users(name)
    _annotate_now(kubectl, name, [RENEWAL_ANNOTATION])
    click.echo(f"stagepipeline/{name}: renewing its Secret")
    for secret, pods in users.items():
        kubectl.set_owners(f"secret/{secret}", pods)


def _annotate_now(kubectl: Kubectl, name: str, annotations: list[str]) -> None:
    """Set annotations to the time. In the spec, the next `kubectl apply` would undo that."""
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    marks = [f"{annotation}={now}" for annotation in annotations]
    kubectl("annotate", "--overwrite", f"stagepipelines.stagewire.dev/{name}", *marks)
