"""Small payloads when the producer is busy, in a flood, behind large ones, and missing."""

import random
import time
from pathlib import Path

from bench.pairs import Pair, Site
from bench.payloads import LARGE, SMALL
from bench.samples import Samples
from bench.targets import UNCHECKED
from bench.transfers import rounds

_FLOOD = 20_000
_LARGE_ONES = 16  # in each round of the stream
_SETTLE_SECONDS = 0.3  # for the delayed acknowledgements of whatever ran before
_POLL_SECONDS = 2.0  # the interval between pings


def measure(site: Site, count: int, samples: Samples) -> None:
    ours = Pair(site, "Stagewire", site.rig(operator=False))  # whose heartbeats would be counted
    unchecked = Pair(site, UNCHECKED)
    theirs = Pair(site, "Query-read-cleanup")
    streaming = Pair(site, "Stagewire", ours.pods)
    polling = Pair(site, "Stagewire", site.rig(senders=8, payload_size="1Mi", operator=False))
    for _ in rounds(count, samples):
        with ours.running():
            _busy(ours, samples)
            for streams in random.sample([0, 1, 64], 3):
                _flood(ours, streams, samples)
            with streaming.running():
                _behind_large(ours, streaming, samples)
        with unchecked.running():
            _flood(unchecked, 0, samples)
        with theirs.running():
            numbers = theirs.numbers(1000)
            tickets, _ = theirs.sender.call("put", SMALL, numbers)
            seconds = sum(theirs.receiver.call("get", numbers, tickets))
            theirs.receiver.call("check", SMALL)
            samples.add(("payloads/s", theirs.name, "flood"), [len(numbers) / seconds])
            _miss(theirs, samples)
        with polling.running():
            _miss(polling, samples)


def _busy(pair: Pair, samples: Samples) -> None:
    # A busy producer waits for the GIL twice before each put, so an idle one pauses that much more.
    for state, pause in (("idle producer", 0.012), ("busy producer", 0.002)):
        pair.sender.call("keep_busy", state == "busy producer")
        samples.add(("put to get", pair.name, state), pair.hand_over(SMALL, 60, pause))
        pair.sender.call("keep_busy", False)
        pair.receiver.call("check", SMALL)


def _flood(pair: Pair, streams: int, samples: Samples) -> None:
    """Of chunks; or with no streams, of offers."""
    numbers, case = pair.numbers(_FLOOD), f"{streams} stream{'s' * (streams > 1)}"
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


def _behind_large(pair: Pair, streaming: Pair, samples: Samples) -> None:
    numbers = streaming.numbers(1)
    tickets, _ = streaming.sender.call("put", LARGE, numbers)
    samples.add(("get", pair.name, "one large"), streaming.receiver.call("get", numbers, tickets))
    streaming.receiver.call("check", LARGE)

    numbers = streaming.numbers(_LARGE_ONES)
    streaming.sender.start("put", LARGE, numbers)
    streaming.receiver.start("discard_stream", LARGE, numbers)
    while not streaming.sender.has_result():
        samples.add(("put to get", pair.name, "behind large ones"), pair.hand_over(SMALL, 10))
    streaming.sender.result()
    streaming.receiver.result()
    pair.receiver.call("check", SMALL)


def _miss(pair: Pair, samples: Samples) -> None:
    pair.receiver.call("miss", 64, 0)  # the first miss of each key subscribes
    time.sleep(_SETTLE_SECONDS)
    before = _packets()
    seconds = pair.receiver.call("miss", 64, _POLL_SECONDS)
    polling = _packets()
    time.sleep(_POLL_SECONDS)  # links carry pings whether or not anyone polls
    extra = (polling - before) - (_packets() - polling)
    samples.add(("miss", pair.name, "64 keys"), [seconds])
    samples.add(("packets beyond an idle link's", pair.name, "64 keys"), [max(extra, 0)])


def _packets() -> int:
    """TCP segments with data, sent from the receiver's namespace."""
    names, counts = map(str.split, Path("/proc/net/netstat").read_text().splitlines()[:2])
    return int(counts[names.index("TCPOrigDataSent")])
