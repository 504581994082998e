"""The cost of one small payload, from `put` to `get`, with ten times the keys or the peers."""

from collections.abc import Sequence
from functools import partial

from bench.pairs import Site
from bench.programs import Edge
from bench.samples import Samples, Turns, take_turns
from bench.targets import OURS
from dev.remote import Remote

KEYS = 10_000, 100_000
PEERS = 8, 80
ENDS = "senders", "receivers"
_OPERATIONS = 400


def measure(site: Site, count: int, samples: Samples) -> None:
    groups = [among_keys(site, keys) for keys in KEYS]
    groups += [among_peers(site, peers, end) for peers in PEERS for end in ENDS]
    take_turns(groups, count, samples)


def among_keys(site: Site, keys: int) -> Turns:
    sender, receiver = site.rig(payload_size="128Mi")
    worker, case = site.worker(), f"{keys:,} keys"
    worker.create(Edge, [sender.socket], [receiver.socket], keys)
    return {case: partial(_time, site, worker, case, ["get"], 1)}


def among_peers(site: Site, peers: int, end: str) -> Turns:
    """With this many pods at one end of the edge, and one at the other."""
    senders, receivers = (peers, 1) if end == "senders" else (1, peers)
    sockets = [pod.socket for pod in site.rig(senders, receivers, payload_size="64Ki")]
    worker = site.worker()
    worker.create(Edge, sockets[:senders], sockets[senders:], 0)
    cases = {f"{peers} {end}": (["get", "take"], peers)}
    if peers > (few := min(PEERS)):  # as many processes at work, so as much of them in the caches
        verbs = ["get", "take"] if end == "senders" else ["get"]  # any receiver may take
        cases[f"{peers} {end}, {few} at work"] = verbs, few
    return {case: partial(_time, site, worker, case, *how) for case, how in cases.items()}


def _time(
    site: Site, worker: Remote, case: str, verbs: Sequence[str], at_work: int, samples: Samples
) -> None:
    for verb in verbs:
        seconds = worker.call("measure", verb, at_work, site.length(_OPERATIONS))
        samples.add((f"send and {verb}", OURS, case), seconds)
