"""Small payloads when the producer is busy, in a flood, behind large ones, and missing."""

import functools
import time
from collections.abc import Callable
from pathlib import Path

from bench.pairs import Pair, Site
from bench.payloads import LARGE, SMALL
from bench.samples import Samples, Turns, take_turns
from bench.targets import OURS, QUERY, UNCHECKED

_FLOOD, _HANDOVERS = 20_000, 60
_LARGE_ONES = 16  # in each round of the stream
_SETTLE_SECONDS = 0.3  # for the delayed acknowledgements of whatever ran before
_POLL_SECONDS = 2.0  # the interval between pings


def measure(site: Site, count: int, samples: Samples) -> None:
    unchecked, theirs = Pair(site, UNCHECKED), Pair(site, QUERY)
    others = [
        {"flood": unchecked.turn(_flood, 0, _FLOOD)},
        {"flood": theirs.turn(_flood_of_gets), "64 keys": theirs.turn(_miss)},
    ]
    take_turns([turns(site), polling(site), *others], count, samples)


def turns(site: Site) -> Turns:
    pair = Pair(site, OURS, site.rig(operator=False))  # whose heartbeats would be counted
    streaming = functools.cache(lambda: Pair(site, OURS, pair.pods))  # if that turn is taken
    flood, handovers = site.length(_FLOOD), site.length(_HANDOVERS)
    return {
        "idle producer": pair.turn(_producer, False, handovers),
        "busy producer": pair.turn(_producer, True, handovers),
        "flood": pair.turn(_flood, 0, flood),
        "1 stream": pair.turn(_flood, 1, flood),
        "64 streams": pair.turn(_flood, 64, flood),
        "behind large ones": pair.turn(behind_large, streaming, site.length(_LARGE_ONES)),
    }


def polling(site: Site) -> Turns:
    pair = Pair(site, OURS, site.rig(senders=8, payload_size="1Mi", operator=False))
    return {"64 keys": pair.turn(_brief_miss if site.brief else _miss)}


def _producer(pair: Pair, busy: bool, count: int, samples: Samples) -> None:
    # A busy producer waits for the GIL twice before each put, so an idle one pauses that much more.
    state, pause = ("busy producer", 0.002) if busy else ("idle producer", 0.012)
    pair.sender.call("keep_busy", busy)
    samples.add(("put to get", pair.name, state), pair.hand_over(SMALL, count, pause))
    pair.sender.call("keep_busy", False)
    pair.receiver.call("check", SMALL)


def _flood(pair: Pair, streams: int, count: int, samples: Samples) -> None:
    """Of chunks; or with no streams, of offers."""
    numbers, case = pair.numbers(count), f"{streams} stream{'s' * (streams > 1)}"
    if streams:
        pair.receiver.start("read_streams", numbers, streams)
        pair.sender.start("stream", SMALL, numbers, streams, reply=False)
    else:
        pair.receiver.start("take", numbers)
        pair.sender.start("offer", SMALL, numbers, reply=False)
    ended = pair.receiver.result()
    (started,) = pair.sender.call("starts")
    pair.receiver.call("check", SMALL)
    samples.add(
        ("payloads/s", pair.name, case if streams else "flood"), [len(numbers) / (ended - started)]
    )


def _flood_of_gets(pair: Pair, samples: Samples) -> None:
    numbers = pair.numbers(1000)
    tickets, _ = pair.sender.call("put", SMALL, numbers)
    seconds = sum(pair.receiver.call("get", numbers, tickets))
    pair.receiver.call("check", SMALL)
    samples.add(("payloads/s", pair.name, "flood"), [len(numbers) / seconds])


def behind_large(pair: Pair, other: Callable[[], Pair], count: int, samples: Samples) -> None:
    with (streaming := other()).running():
        streaming.gets(LARGE)  # as connections that were idle have been closed
        samples.add(("get", pair.name, "one large"), streaming.gets(LARGE))
        numbers = streaming.numbers(count)
        streaming.sender.start("put", LARGE, numbers)
        streaming.receiver.start("discard_stream", LARGE, numbers)
        while not streaming.sender.has_result():
            samples.add(("put to get", pair.name, "behind large ones"), pair.hand_over(SMALL, 10))
        streaming.sender.result()
        streaming.receiver.result()
    pair.receiver.call("check", SMALL)


def _brief_miss(pair: Pair, samples: Samples) -> None:
    """Times the polls, and does not count packets."""
    pair.receiver.call("miss", 64, 0)  # the first miss of each key subscribes
    samples.add(("miss", pair.name, "64 keys"), [pair.receiver.call("miss", 64, 0.2)])


def _miss(pair: Pair, samples: Samples) -> None:
    pair.receiver.call("miss", 64, 0)  # the first miss of each key subscribes
    time.sleep(_SETTLE_SECONDS)
    before = _packets()
    seconds = pair.receiver.call("miss", 64, _POLL_SECONDS)
    after = _packets()
    time.sleep(_POLL_SECONDS)  # links carry pings whether or not anyone polls
    extra = (after - before) - (_packets() - after)
    samples.add(("miss", pair.name, "64 keys"), [seconds])
    samples.add(("packets beyond an idle link's", pair.name, "64 keys"), [max(extra, 0)])


def _packets() -> int:
    """TCP segments with data, sent from the receiver's namespace."""
    names, counts = map(str.split, Path("/proc/net/netstat").read_text().splitlines()[:2])
    return int(counts[names.index("TCPOrigDataSent")])
