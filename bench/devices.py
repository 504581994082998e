"""From one device's memory to another's, between two processes on loopback. Run by `make gpu`."""

import contextlib
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import click
import torch

from bench import docs, report
from bench.methods import devices, mooncake
from bench.methods.devices import Load
from bench.samples import Samples, Turns, take_turns
from bench.targets import OURS, UNCHECKED
from dev import loopback
from dev.remote import Remote
from dev.rig import Rig
from stagewire.units import KiB, MiB


class _Method(NamedTuple):
    end: type[devices.End]
    engine: str = "Stream"
    transport: dict[str, Any] | None = None


_METHODS = {
    OURS: _Method(devices.Ours),
    UNCHECKED: _Method(devices.Ours, transport={"checksum": False}),
    f"{OURS}, same node": _Method(devices.Ours, transport={"sameNode": "SharedMemory"}),
    f"{OURS} over Mooncake": _Method(devices.Ours, "Mooncake"),
    f"{OURS} over Mooncake, unchecked": _Method(devices.Ours, "Mooncake", {"checksum": False}),
    "Pinned memory and four sockets": _Method(devices.Staged),
    "Mooncake, tuned": _Method(devices.Mooncake, "Mooncake"),
}
_LOADS = {
    "64 KiB": Load(64 * KiB),
    "16 MiB": Load(16 * MiB),
    "256 MiB": Load(256 * MiB),
    "64 MiB in pages of 16 KiB": Load(64 * MiB, 32, 16 * KiB),
    "256 MiB in pages of 64 KiB": Load(256 * MiB, 32, 64 * KiB),
}
_MEASURE = "put to get"


@click.command()
@click.option("--device", default="cuda", show_default=True)
@click.option("--rounds", default=15, type=click.IntRange(1), show_default=True)
@click.option("--docs", "to_docs", is_flag=True, help="Put the figures in the docs.")
def main(device: str, rounds: int, to_docs: bool) -> None:
    """Time a tensor and `Pages` from `put` to the end of `get`, beside other ways to move them."""
    methods, samples = _METHODS, Samples()
    if not (importlib.util.find_spec("mooncake") and loopback.is_all_there_is()):
        print("Leaving out Mooncake, which must be installed, and have no network but loopback")
        methods = {name: each for name, each in methods.items() if each.engine == "Stream"}
    with contextlib.ExitStack() as stack:
        pairs = {name: _start(each, device, stack) for name, each in methods.items()}
        take_turns([_turns(name, *pair) for name, pair in pairs.items()], rounds, samples)
    rows = (
        [name, *(f"{1000 * samples.median(_MEASURE, name, case):.3g}" for case in _LOADS)]
        for name in methods
    )
    card = torch.cuda.get_device_name() if device == "cuda" else device
    table = report.section(f"Milliseconds on {card}, with {docs.machine()}", ["", *_LOADS], rows)
    print(table)
    if to_docs:
        docs.rewrite("devices", table)


def _start(method: _Method, device: str, stack: contextlib.ExitStack) -> list[Remote]:
    envs = _agents(method, device, stack) if method.end is devices.Ours else [{}, {}]
    ends = [stack.enter_context(contextlib.closing(Remote(env=mooncake.TUNED | e))) for e in envs]
    for end in ends:
        end.start(method.end, device)
    return ends


def _agents(method: _Method, device: str, stack: contextlib.ExitStack) -> Iterator[dict[str, str]]:
    edge = {"from": "a", "to": "b", "payloadSize": "257Mi", "inFlight": 2, "engine": method.engine}
    pool = {} if method.engine == "Stream" else {"pool": {"device": device}}
    rig = Rig([edge], dict.fromkeys("ab", pool), transport=method.transport or {})
    stack.callback(rig.close)
    pods = [rig.add(stage) for stage in "ab"]
    rig.wait_reported(120)
    return ({"STAGEWIRE_SOCKET": str(pod.socket)} for pod in pods)


def _turns(name: str, sender: Remote, receiver: Remote) -> Turns:
    for end in sender, receiver:
        end.result()
    receiver.call("connect", sender.call("serve"))
    return {case: partial(_turn, sender, receiver, name, case) for case in _LOADS}


def _turn(sender: Remote, receiver: Remote, name: str, case: str, samples: Samples) -> None:
    sent = sender.call("choose", _LOADS[case], False)
    receiver.call("choose", _LOADS[case], True)
    receiver.start("timed_get", sent)
    started = sender.call("timed_put")
    samples.add((_MEASURE, name, case), [receiver.result() - started])
    receiver.call("check", sent)


if __name__ == "__main__":
    main()
