"""A world that does what the planner says, one step at a time."""

import dataclasses
import itertools

from msgspec.structs import replace

from stagewire.protocol import VERSION
from stagewire.protocol.control import Heartbeat, Report
from stagewire.protocol.figures import EdgeFigures, Figures
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.status import PipelineStatus
from stagewire_operator.cluster.fitting import Admitted
from stagewire_operator.cluster.pods import PodBuilder
from stagewire_operator.cluster.settings import AgentImage, OperatorSettings
from stagewire_operator.plan.planner import plan
from stagewire_operator.plan.revisions import in_effect
from stagewire_operator.plan.sizing import stage_hash
from stagewire_operator.plan.status import describe
from stagewire_operator.plan.world import Image, Phase, Pod, Scale, World


def image(version):
    return {"spec": {"containers": [{"name": "main", "image": f"app:{version}"}]}}


OWNER = {"metadata": {"name": "p", "namespace": "n", "uid": "12345678"}, "spec": {"replicas": 1}}
SETTINGS = OperatorSettings(AgentImage("ours", "Never"))


def pod_of(site, plan, settings=SETTINGS, limit_ranges=(), admit=lambda spec: spec):
    """As the operator would create it. `admit` is what the namespace makes of a pod's spec."""
    image = Image(settings.image.name, settings.image.pull_policy)
    revisions = [replace(each, image=image) for each in site.revisions]
    owners = {s: {"metadata": {"name": f"p-{s}", "uid": x.uid}} for s, x in site.scales.items()}
    builder = PodBuilder(OWNER, owners, revisions, settings)
    spec = builder.without_sidecars(plan, limit_ranges)["spec"]
    main = spec["containers"][0]["name"]
    return builder.whole(plan, Admitted(admit(spec), main, limit_ranges))


def figures(to=None, backlog=0, age=0, blocked=0, asking=0, **load):
    outbound = {to: EdgeFigures(1, backlog=backlog, oldest_age=age, waiting=blocked)} if to else {}
    return Figures(
        outbound, {"a": EdgeFigures(1, waiting=asking, subscriptions=asking)}, False, **load
    )


class Site:
    prefix = "pod"  # of UIDs

    def __init__(self, document, **world):
        self.pods = []
        self.previous = PipelineStatus()
        self.revisions = []
        self.applied = []  # each manifest's stages, with their hashes
        self.assigned = {}  # the routes that agents hold, by pod UID
        self.asking = {}  # since when, by pod UID
        self.reported = {"protocol": VERSION}  # by every agent
        self.busy = {}  # figures, by pod UID
        self.now = 1000.0
        self.world_fields = world
        self._numbers = itertools.count()
        self.apply(document)

    def apply(self, document):
        self.pipeline = in_effect(parse_pipeline(document), self.revisions)
        stages = self.pipeline.spec.stages
        self.applied.append({(each.name, stage_hash(self.pipeline, each)) for each in stages})
        self.scales = {
            s.name: Scale(f"uid-{s.name}", s.replicas) for s in self.pipeline.spec.stages
        }

    def world(self, **changes):
        heartbeats = {
            pod.uid: Heartbeat(pod.uid, self.busy.get(pod.uid, figures()), pod.uid not in self.busy)
            for pod in self.pods
            if pod.host
        }
        fields = {"pods": self.pods, "heartbeats": heartbeats, "previous": self.previous}
        fields["revisions"] = self.revisions
        return World(self.now, self.scales, **fields | self.world_fields | changes)

    def plan(self):
        return plan(self.pipeline, self.world(reports=self.reports()))

    def live(self, stage=None):
        return [p for p in self.pods if not p.terminating and stage in (None, p.plan.stage)]

    def step(self):
        """Act on one plan, and return what was done, such as ["+a0", "-b1"]."""
        return self.act(self.plan())

    def step_halfway(self, rng):
        """As an operator does that dies in a pass, and so writes no status."""
        steps, status = self.plan(), self.previous

        def cut(whole, *names):
            some = {name: getattr(whole, name)[: rng.randint(0, 3)] for name in names}
            return dataclasses.replace(whole, **some)

        gangs = cut(steps.gangs, "open", "release")
        self.act(dataclasses.replace(cut(steps, "create", "delete"), gangs=gangs))
        self.previous = status

    def act(self, steps):
        self.assigned = steps.routes
        if steps.revision not in self.revisions:
            self.revisions = [*self.revisions, steps.revision]
        self.revisions = [each for each in self.revisions if each not in steps.obsolete]
        images = {each.number: each.image for each in self.revisions}
        for planned in steps.create:
            assert planned.name not in [pod.plan.name for pod in self.pods]
            uid = f"{self.prefix}-{next(self._numbers):04}"
            pod = Pod(planned, uid, f"uid-{planned.stage}", Phase.STARTING, self.now)
            is_gated = planned.gang and planned.gang.provider == "Default"
            gang = {"unplaced": bool(planned.gang), "opened": 0.0 if is_gated else self.now}
            self.pods.append(
                dataclasses.replace(pod, image=images[planned.revision_number], **gang)
            )
        for pod in steps.gangs.open:
            self.change(pod, opened=self.now)
        for pod in steps.gangs.release:
            self.change(pod, unplaced=False)
        for pod, _ in steps.delete:
            self.change(pod, terminating=True, stop_began=self.now)
        world = self.world(reports=self.reports())
        self.previous = describe(self.pipeline, world, steps)
        created = [f"+{pod.stage}{pod.replica}" for pod in steps.create]
        return created + [f"-{pod.plan.stage}{pod.plan.replica}" for pod, _ in steps.delete]

    def change(self, pod, **changes):
        self.pods = [
            dataclasses.replace(p, **changes) if p.uid == pod.uid else p for p in self.pods
        ]

    def become_ready(self):
        for pod in self.pods:
            if pod.unplaced and pod.opened and not pod.node:
                self.change(pod, node="node", bound_at=self.now, problem=None)
            elif pod.phase is Phase.STARTING and not pod.unplaced:
                ready = {"phase": Phase.READY, "problem": None, "ready_since": self.now}
                self.change(pod, host=f"host-{pod.uid}", **ready)

    def finish_draining(self):
        self.pods = [pod for pod in self.pods if not pod.terminating]

    def settle(self):
        """Every step until there is none, with pods that start and stop at once."""
        history = []
        for _ in range(300):
            self.become_ready()
            self.finish_draining()
            self.now += 100
            before = self.previous
            if done := self.step():
                history.append(done)
            elif before == self.previous and not self.plan().retry_at:
                return history
        raise AssertionError("it never settles")

    @property
    def routes(self):
        return self.plan().routes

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
                asking_since=self.asking.get(uid, 0.0),
                **self.reported,
            )
            for uid, routes in plan(self.pipeline, self.world()).routes.items()
        }

    def status(self, reports=None, refusals=None, previous=None):
        world = self.world(reports=self.reports() if reports is None else reports)
        world = dataclasses.replace(world, previous=previous or self.previous)
        steps = plan(self.pipeline, world)
        return describe(self.pipeline, world, steps, refusals)


def settled(document, **world):
    site = Site(document, **world)
    site.settle()
    return site


def mixed_paths(site, entry):
    """What a request could meet, by the agents' routes, that no applied manifest had.

    A path ends when it is back at the entry.
    """
    routes, pods = site.assigned, {pod.uid: pod for pod in site.pods}
    found, seen = [], set()

    def walk(pod, met):
        met = met | {(pod.plan.stage, pod.plan.stage_hash)}
        if (pod.uid, met) in seen:
            return
        seen.add((pod.uid, met))
        if not any(met <= each for each in site.applied):
            found.append(met)
        for stage, outbound in routes[pod.uid].outbound.items():
            for receiver in filter(None, map(pods.get, outbound.receivers)):
                if (pod.image, pod.plan.secret) != (receiver.image, receiver.plan.secret):
                    found.append({pod.plan.name, receiver.plan.name})
                if stage != entry:
                    walk(receiver, met)

    for pod in site.pods:
        if pod.plan.stage == entry and pod.uid in routes:
            walk(pod, frozenset())
    return found
