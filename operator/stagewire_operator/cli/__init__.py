"""The `stagewire` command."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

import click

from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.manifest import read_objects, read_pipelines
from stagewire_operator.cli.dry_run import dry_run
from stagewire_operator.cli.plan_tables import print_plan
from stagewire_operator.local import HOST, RunFailed
from stagewire_operator.local.command import fixed_count
from stagewire_operator.local.manifest import Manifest
from stagewire_operator.plugin.kubectl import Kubectl
from stagewire_operator.plugin.options import with_kubectl
from stagewire_operator.plugin.output import write_any_text

T = TypeVar("T")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="stagewire")
def main() -> None:
    """Check a StagePipeline manifest, run it on this machine, or try an engine here."""
    write_any_text()


@main.command(short_help="Validate FILE, and print each pod's plan.")
@click.argument("file", type=click.File("rb"))
@click.option("--server", is_flag=True, help="Also have your cluster dry-run it, and its pods.")
@with_kubectl
def check(kubectl: Kubectl, file: BinaryIO, server: bool) -> None:
    """Validate FILE offline, and print the ports, pools and memory of each pod."""
    pipelines, objects = _read(file, lambda data: (read_pipelines(data), read_objects(data)))
    documents = [each for each in objects if each.get("kind") == "StagePipeline"]
    is_admitted = True
    for pipeline, document in zip(pipelines, documents, strict=True):
        try:
            print_plan(pipeline, is_offline=not server)
        except InvalidSpec as error:
            raise click.ClickException(f"{file.name} is not valid:\n  {error}") from None
        for is_well, line in dry_run(kubectl, document, pipeline) if server else ():
            click.echo(line, err=not is_well)
            is_admitted &= is_well
    sys.exit(not is_admitted)


@main.command(short_help="Run FILE on this machine, with no cluster.")
@click.argument("file", type=click.File("rb"))
@click.option(
    "--until", metavar="STAGE", help="Stop when this stage's processes exit, with their status."
)
@click.option(
    "--host",
    default=HOST,
    show_default=True,
    metavar="ADDRESS",
    help="With vllm or vllmOmni, where the API listens.",
)
@click.option(
    "--reload", is_flag=True, help="Restart the programs whenever FILE or a Python file changes."
)
def run(file: BinaryIO, until: str | None, host: str, reload: bool) -> None:
    """Run FILE with no cluster: real agents on loopback, and each replica as a process.

    Each replica runs its first container's command, args and env in the current folder, with the
    ConfigMaps and Secrets that are in FILE. One that fails is restarted. Ctrl-C stops everything.
    """
    _require_linux("run")
    from stagewire_operator.local import runner  # which cannot be imported elsewhere

    if reload and (until or not Path(file.name).is_file()):
        raise click.UsageError("--reload needs a regular FILE, and cannot be used with --until")
    manifest = _read(file, Manifest.read)
    stages = [stage.name for stage in manifest.pipeline.spec.stages if fixed_count(stage)]
    if until is not None and until not in stages:
        message = f"{until!r} is not a stage with replicas; those are {', '.join(stages) or 'none'}"
        raise click.BadParameter(message, param_hint="--until")
    try:
        sys.exit(runner.run(manifest, until, host, Path(file.name) if reload else None))
    except (InvalidSpec, RunFailed) as error:
        raise click.ClickException(str(error)) from None


@main.command(short_help="Try an engine on this machine's hardware.")
@click.option(
    "--engine",
    type=click.Choice(["Stream", "Mooncake", "Yuanrong"], case_sensitive=False),
    default="Stream",
    show_default=True,
)
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda", "npu"]),
    help="Where tensors lie.  [default: npu for Yuanrong, else cpu]",
)
@click.option("--protocol", default="", help="The engine's, such as rdma.  [default: its own]")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
def doctor(engine: str, device: str | None, protocol: str, host: str) -> None:
    """Run the conformance suite on this machine's hardware, and measure a transfer rate.

    Two processes take part, on a device each if there are two. It needs torch. While it runs, an
    engine's own ports are open to anyone who can reach them, and Mooncake's are on every interface.
    """
    _require_linux("doctor")
    device = device or ("npu" if engine == "Yuanrong" else "cpu")
    argv = [sys.executable, "-P", "-m", "stagewire.doctor", engine, device, protocol, host]
    os.execv(argv[0], argv)


def _require_linux(command: str) -> None:
    if sys.platform != "linux":
        raise click.ClickException(f"`stagewire {command}` needs Linux; use a container or WSL")


def _read(file: BinaryIO, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(file.read())
    except InvalidSpec as error:
        faults = "".join(f"\n  {line}" for line in str(error).splitlines())
        raise click.ClickException(f"{file.name} is not valid:{faults}") from None
