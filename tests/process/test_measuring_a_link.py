"""`kubectl stagewire measure`, with its two ends beside real agents."""

import re
import sys

import pytest

from stagewire_operator.plugin.kubectl import KubectlFailed
from stagewire_operator.plugin.measuring import measure, summary
from tests.process.helpers import MiB, inbound, wait_empty


def probe(pod, *arguments):
    settings = (f"{name}={value}" for name, value in pod.env.items() if "STAGEWIRE" in name)
    return ["env", *settings, sys.executable, "-m", "stagewire.agent", "--", *arguments]


def test_it_times_small_and_full_payloads_and_leaves_the_pipelines_own_alone(edge):
    _, a, b = edge(payloadSize="4Mi", inFlight=2)
    a.wire.offer("b", "theirs", bytes(4 * MiB))
    small, large = measure(probe(a, "probe-to", "b"), probe(b, "probe-from", "a"), 0.2)
    assert re.match(r"get of 4Ki: [\d.]+ ms \(", small)
    assert re.match(r"get of 4Mi: [\d.]+ ms, [\d.]+ Gbit/s", large)
    assert inbound(b).delivered_bytes > 8 * MiB
    assert b.wire.take("a") == ("theirs", bytes(4 * MiB))
    wait_empty(a, b)


def test_an_end_that_fails_is_quoted_and_nothing_is_left(edge):
    _, a, b = edge()
    with pytest.raises(KubectlFailed, match="no such edge, as this pod receives from only a"):
        list(measure(probe(a, "probe-to", "b"), probe(b, "probe-from", "nobody"), 0.2))
    wait_empty(a, b)


def test_the_figure_leaves_out_the_first_payloads():
    assert summary(125_000_000, [9.0, 5.0, 0.5, 0.5]).split(": ")[1] == (
        "500.00 ms, 2 Gbit/s (the median of the last 2; the first took 9000.00 ms)"
    )
