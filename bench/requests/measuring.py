"""Running the part, and its targets."""

import contextlib
import dataclasses
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from bench import report
from bench.pairs import Site
from bench.requests import ours
from bench.requests.delay import DelayedLink
from bench.requests.load import STAGES, create
from bench.samples import Name, Samples, Turns, take_turns
from bench.targets import OURS, Target
from dev import CACHE
from dev.remote import Remote
from dev.rig import Rig, RigPod
from dev.shell import run, step
from stagewire.protocol.control import Routes
from stagewire.units import KiB

DYNAMO, RAY = "Dynamo", "Ray Serve"
_PEERS = "ai-dynamo-runtime==1.6.1", "ray[serve]==2.61.*", "click", "uvloop"
_PEERS_VENV = CACHE / "request-peers"
_RAY_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"}
_ROUND_TRIP = 0.05
_QUEUED, _QUEUED_SIZES = 20, {"4 KiB": 4 * KiB, "100 KiB": 100 * KiB}
_REPLICAS, _SESSIONS = 4, 64
_PROMPTS = 6 * ours.BATCH

_LATENCY, _RATE, _TOKENS = (
    "seconds for one 4 KiB request",
    "requests/s, 64 at once",
    "tokens/s, 64 streams",
)
_LARGE, _BARE = "seconds for one 16 MiB request", "Four bare hops"
_MODEL, _DIRECT = "prompts/s", "No Stagewire"
_RING = "three stages"


def install() -> None:
    if not (done := _PEERS_VENV / " ".join(_PEERS)).exists():
        with step(f"Installing {', '.join(_PEERS[:2])}"):
            run(sys.executable, "-m", "venv", _PEERS_VENV)
            run(_PEERS_VENV / "bin/pip", "install", "--quiet", *_PEERS)
        done.touch()
    with step("Fetching the model"):
        run(sys.executable, "-c", "from bench.requests import ours; ours.load_model()")


def measure(site: Site, count: int, samples: Samples) -> None:
    """Idle Ray takes a share of the cores, so it runs only in its own phase."""
    phases: list[list[Callable[[Site], Turns]]] = [
        [_stagewire, _dynamo, _bare],
        [_ray],
        [_delayed],
        [_affinity],
        [_model],
    ]
    for phase in phases:
        with contextlib.ExitStack() as stack:
            own = dataclasses.replace(site, stack=stack)
            rounds = count if phase is phases[0] else -(-count // 3)
            take_turns([start(own) for start in phase], rounds, samples)


def targets() -> Iterator[Target]:
    def ratio(above: Name, below: Name) -> Callable[[Samples], float]:
        return lambda samples: samples.median(*above) / samples.median(*below)

    def to_dynamo(measure: str) -> Callable[[Samples], float]:
        return ratio((measure, OURS, _RING), (measure, DYNAMO, _RING))

    def plain(*name: str) -> Callable[[Samples], float]:
        return lambda samples: samples.median(*name)

    yield Target("One 4 KiB request: time ÷ Dynamo's", "≤", 0.6, to_dynamo(_LATENCY))
    yield Target("Requests a second, 64 at once: ÷ Dynamo's", "≥", 3, to_dynamo(_RATE))
    yield Target("Tokens a second, 64 streams: ÷ Dynamo's", "≥", 4, to_dynamo(_TOKENS))
    large = ratio((_LARGE, OURS, _RING), (_LARGE, _BARE, _RING))
    yield Target("One 16 MiB request: time ÷ four bare `put` → `get` hops", "≤", 1.3, large)
    for size in _QUEUED_SIZES:
        what = f"{_QUEUED} queued requests of {size}, on a delayed link: round trips each"
        yield Target(what, "≤", 0.2, plain("round trips each", OURS, f"queued, {size}"))
    batched = ratio((_MODEL, OURS, "batches of 16"), (_MODEL, _DIRECT, "batches of 16"))
    yield Target("A model in batches of 16: throughput ÷ with no Stagewire", "≥", 0.9, batched)
    sticky, used = (plain(each, OURS, "half load") for each in ("share on one replica", "replicas"))
    yield Target("Affinity at half load: share of a session on one replica", "≥", 0.95, sticky)
    yield Target(f"Affinity at half load: replicas used, of {_REPLICAS}", "≥", _REPLICAS, used)


def markdown(samples: Samples) -> str:
    rows = (
        [
            name[0].removeprefix("seconds for "),
            *name[1:],
            report.amount(name[0], samples.median(*name)),
        ]
        for name in sorted(samples.values)
        if name[2] == _RING or name[0] == _MODEL
    )
    return report.section("Figures", ["", "With", "Case", "p50"], rows)


def _common(front: Remote, method: str, scale: float = 1) -> Turns:
    def latency(samples: Samples) -> None:
        samples.add((_LATENCY, method, _RING), front.call("latencies", int(200 * scale)))

    def rate(samples: Samples) -> None:
        samples.add((_RATE, method, _RING), [front.call("requests_per_second", int(20 * scale))])

    def tokens(samples: Samples) -> None:
        samples.add((_TOKENS, method, _RING), [front.call("tokens_per_second", 200)])

    return {"latency": latency, "rate": rate, "tokens": tokens}


def _stagewire(site: Site) -> Turns:
    first, *others = _ring(site)
    for index, pod in enumerate(others, 1):
        _worker(site, pod, ours.serve, index)
    front = _worker(site, first, ours.Front)
    return _common(front, OURS) | {"large": partial(_large, front, OURS)}


def _bare(site: Site) -> Turns:
    front, *_ = [_worker(site, pod, ours.BareHop, n) for n, pod in enumerate(_ring(site))]
    return {"large": partial(_large, front, _BARE)}


def _large(front: Remote, method: str, samples: Samples) -> None:
    samples.add((_LARGE, method, _RING), front.call("large", 6))


def _dynamo(site: Site) -> Turns:
    folder = site.stack.enter_context(tempfile.TemporaryDirectory())
    env = {"DYN_FILE_KV": folder, "DYN_LOG": "error", "DYN_TCP_RPC_HOST": "127.0.0.1"}
    for index in range(STAGES, 0, -1):
        _peer(site, env, "dynamo_runtime", "serve", index)
    return _common(_peer(site, env, "dynamo_runtime", "Front"), DYNAMO)


def _ray(site: Site) -> Turns:
    folder = site.stack.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
    front = _peer(site, _RAY_ENV, "ray_serve", "Front", folder)
    site.stack.callback(front.call, "close")
    return _common(front, RAY, scale=0.5)


def _delayed(site: Site) -> Turns:
    rig = site.stack.enter_context(contextlib.closing(Rig(_edges(["s0", "s1"], "1Mi"))))
    pods, link = [rig.add("s0"), rig.add("s1")], site.worker()
    link.create(DelayedLink, _ROUND_TRIP)
    ports = {pod.uid: link.call("listen", pod.ports.data) for pod in pods}

    def reroute(routes: Routes) -> Routes:
        senders = routes.inbound.items()
        delayed = {s: tuple(replace(e, port=ports[e.uid]) for e in each) for s, each in senders}
        return replace(routes, inbound=delayed)

    rig.reroute = reroute
    rig.push()
    rig.wait_connected()
    _worker(site, pods[1], ours.serve, STAGES)
    front = _worker(site, pods[0], ours.Front)

    def turn(case: str, samples: Samples) -> None:
        trips = [front.call("queued", _QUEUED, _QUEUED_SIZES[case]) / _ROUND_TRIP for _ in range(3)]
        if min(trips) < 1:
            raise AssertionError("the link has no delay")
        samples.add(("round trips each", OURS, f"queued, {case}"), [t / _QUEUED for t in trips])

    return {case: partial(turn, case) for case in _QUEUED_SIZES}


def _affinity(site: Site) -> Turns:
    first, *others = site.agents(["s0", *["s1"] * _REPLICAS], _edges(["s0", "s1"], "1Mi"))
    for pod in others:
        _worker(site, pod, ours.serve_sessions, pod.uid)
    front = _worker(site, first, ours.Front)

    def turn(samples: Samples) -> None:
        share, used = front.call("sessions", _SESSIONS, 640, _REPLICAS / ours.SERVICE_SECONDS / 2)
        samples.add(("share on one replica", OURS, "half load"), [share])
        samples.add(("replicas", OURS, "half load"), [used])

    return {"sessions": turn}


def _model(site: Site) -> Turns:
    turns: Turns = {}
    for case, size in (("unbatched", 1), ("batches of 16", ours.BATCH)):
        first, second = site.agents(["s0", "s1"], _edges(["s0", "s1"], "1Mi"))
        model, front = _worker(site, second, ours.Model, size), _worker(site, first, ours.Front)
        turns[case] = partial(_model_turn, model, front, case, _PROMPTS if size > 1 else ours.BATCH)
    return turns


def _model_turn(model: Remote, front: Remote, case: str, count: int, samples: Samples) -> None:
    direct, tokens = model.call("directly", count)
    samples.add((_MODEL, _DIRECT, case), [direct])
    samples.add((_MODEL, OURS, case), [front.call("prompts_per_second", count, tokens)])


def _ring(site: Site) -> list[RigPod]:
    names = [f"s{index}" for index in range(STAGES + 1)]
    return site.agents(names, _edges(names, "16Mi"))


def _edges(names: Sequence[str], size: str) -> list[dict[str, str]]:
    pairs = itertools.pairwise([*names, names[0]])
    return [{"from": sender, "to": receiver, "payloadSize": size} for sender, receiver in pairs]


def _worker(site: Site, pod: RigPod, make: Any, *arguments: object) -> Remote:
    worker = site.worker({"STAGEWIRE_SOCKET": str(pod.socket), "HF_HUB_OFFLINE": "1"})
    worker.create(make, *arguments)
    return worker


def _peer(site: Site, env: Mapping[str, str], module: str, name: str, *arguments: object) -> Remote:
    """It runs where there is only loopback."""
    worker = Remote(env=env, python=str(_PEERS_VENV / "bin/python"))
    site.stack.callback(worker.close)
    worker.create(create, f"bench.requests.{module}", name, *arguments)
    return worker
