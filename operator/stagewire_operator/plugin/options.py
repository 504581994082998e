"""kubectl's own options, for commands that reach the cluster."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import click

from stagewire_operator.plugin.kubectl import Kubectl, KubectlFailed

F = TypeVar("F", bound=Callable[..., None])


def kubectl_options(command: F) -> F:
    """They may come before or after a subcommand, and are kept in the context's list."""

    def note(context: click.Context, option: click.Parameter, value: str | None) -> None:
        context.ensure_object(list).extend([f"--{option.name}={value}"] if value else [])

    for names in (["--kubeconfig"], ["--context"], ["-n", "--namespace"]):
        option = click.option(*names, help="As for kubectl.", expose_value=False, callback=note)
        command = option(command)
    return command


def with_kubectl(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(Kubectl(click.get_current_context().obj), **arguments)
        except KubectlFailed as error:
            raise click.ClickException(str(error)) from None

    return kubectl_options(run)
