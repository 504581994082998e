"""A world that does what the planner says, one step at a time."""

import dataclasses
import itertools

from stagewire.protocol.control import Report
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.status import PipelineStatus
from stagewire_operator.plan.planner import plan
from stagewire_operator.plan.status import describe
from stagewire_operator.plan.world import Phase, Pod, Scale, World


class Site:
    def __init__(self, document, **world):
        self.pods = []
        self.now = 1000.0
        self.world_fields = world
        self._numbers = itertools.count()
        self.apply(document)

    def apply(self, document):
        self.pipeline = parse_pipeline(document)
        self.scales = {
            s.name: Scale(f"uid-{s.name}", s.replicas) for s in self.pipeline.spec.stages
        }

    def world(self, **changes):
        return World(self.now, self.scales, pods=self.pods, **self.world_fields | changes)

    def step(self):
        """Act on one plan, and return what was done, such as ["+a0", "-b1"]."""
        steps = plan(self.pipeline, self.world())
        for planned in steps.create:
            assert planned.name not in [pod.plan.name for pod in self.pods]
            uid = f"pod-{next(self._numbers):04}"
            self.pods.append(Pod(planned, uid, f"uid-{planned.stage}", Phase.STARTING, self.now))
        for pod, _ in steps.delete:
            self.change(pod, terminating=True)
        created = [f"+{pod.stage}{pod.replica}" for pod in steps.create]
        return created + [f"-{pod.plan.stage}{pod.plan.replica}" for pod, _ in steps.delete]

    def change(self, pod, **changes):
        self.pods = [
            dataclasses.replace(p, **changes) if p.uid == pod.uid else p for p in self.pods
        ]

    def become_ready(self):
        for pod in self.pods:
            if pod.phase is Phase.STARTING:
                self.change(pod, phase=Phase.READY, host=f"host-{pod.uid}", ready_since=self.now)

    def settle(self):
        """Every step until there is none, with pods that start and stop at once."""
        history = []
        for _ in range(100):
            self.become_ready()
            self.pods = [pod for pod in self.pods if not pod.terminating]
            self.now += 100
            if not (done := self.step()):
                return history
            history.append(done)
        raise AssertionError("it never settles")

    @property
    def routes(self):
        return plan(self.pipeline, self.world()).routes

    def reports(self):
        """What agents say when every link is up."""
        return {
            uid: Report(
                uid,
                None,
                {stage: tuple(s.uid for s in senders) for stage, senders in routes.inbound.items()},
                {stage: outbound.receivers for stage, outbound in routes.outbound.items()},
                {},
                {},
            )
            for uid, routes in self.routes.items()
        }

    def status(self, reports=None, refusals=None, previous=None):
        world = self.world(reports=self.reports() if reports is None else reports)
        return describe(self.pipeline, world, refusals or {}, previous or PipelineStatus())


def settled(document, **world):
    site = Site(document, **world)
    site.settle()
    return site
