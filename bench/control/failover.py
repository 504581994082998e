"""How long the work waits when the leader is stopped, or killed."""

import contextlib
import os
import signal
import time

from bench.control.fleet import POD, created, fleet, operator
from bench.control.site import pipeline
from bench.samples import Samples


def measure(count: int, samples: Samples) -> None:
    with fleet() as site, contextlib.ExitStack() as stack:
        leader = stack.enter_context(operator(site, 0))
        site.create(
            pipeline("p", {"replicas": 0, "template": POD}, {"replicas": 0, "template": POD})
        )
        turns = [("stopped", signal.SIGTERM), ("killed", signal.SIGKILL)] * count
        for number, (case, signum) in enumerate(turns, 1):
            standby = stack.enter_context(operator(site, number))
            began = time.time()
            os.kill(leader, signum)
            site.kubectl("scale", "pipelinestage/p-a", f"--replicas={number}")
            samples.add(
                ("seconds to the next pod", "Stagewire", f"leader {case}"),
                [created(site, number) - began],
            )
            leader = standby
