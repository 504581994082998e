"""What each gang scheduler needs: marks on the pods, and perhaps an object for their group.

To add one, subclass `Provider`, and name it here and in the spec. Which pods form a gang, and when
it is made and deleted, is decided in `plan.gangs` for all of them alike.
"""

from collections.abc import Sequence

from stagewire_operator.api import GROUP
from stagewire_operator.api.quantities import format_quantity
from stagewire_operator.cluster.fitting import effective
from stagewire_operator.cluster.kinds import Kind, Object
from stagewire_operator.plan.world import Gang

SCHEDULING_GATE = f"{GROUP}/gang"
OPENED_ANNOTATION = f"{GROUP}/gang-opened"  # when that gate was removed


class Provider:
    kind: Kind | None = None  # of the object that must exist before the pods
    finalizer = ""  # that it puts on pods, and would leave on those that we delete

    def mark(self, pod: Object, gang: Gang, index: int) -> None:
        """Change the gang's pod with that index. What its template says is left as it is."""

    def group(self, gang: Gang, specs: Sequence[Object]) -> Object:
        """The spec of the gang's object, given those of its pods."""
        first = specs[0]
        optional = {"queue": gang.queue, "priorityClassName": first.get("priorityClassName")}
        return {"minMember": len(specs)} | {name: v for name, v in optional.items() if v}


class _Default(Provider):
    def mark(self, pod: Object, gang: Gang, index: int) -> None:
        if not (spec := pod["spec"]).get("nodeName"):  # which goes with no gate
            spec["schedulingGates"] = [*spec.get("schedulingGates", ()), {"name": SCHEDULING_GATE}]


class _Volcano(Provider):
    kind = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")

    def mark(self, pod: Object, gang: Gang, index: int) -> None:
        _schedule_by(pod, "volcano")
        pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] = gang.name

    def group(self, gang: Gang, specs: Sequence[Object]) -> Object:
        holders = (c for s in specs for c in (s, *s.get("initContainers", ()), *s["containers"]))
        stated = (holder.get("resources") or {} for holder in holders)
        names = {
            n for each in stated for kind in ("requests", "limits") for n in each.get(kind, ())
        }
        totals = {name: [effective(spec, name, "requests") for spec in specs] for name in names}
        least = {name: format_quantity(sum(a[1:], a[0])) for name, a in sorted(totals.items())}
        return super().group(gang, specs) | ({"minResources": least} if least else {})


class _Kai(Provider):
    kind = Kind("scheduling.run.ai/v2alpha2", "PodGroup", "podgroups")

    def mark(self, pod: Object, gang: Gang, index: int) -> None:
        _schedule_by(pod, "kai-scheduler")
        marks = {"pod-group-name": gang.name, "kai.scheduler/skip-podgrouper": "true"}
        pod["metadata"]["annotations"] |= marks

    def group(self, gang: Gang, specs: Sequence[Object]) -> Object:
        return {"queue": "default-queue"} | super().group(gang, specs)


class _Kueue(Provider):
    finalizer = "kueue.x-k8s.io/managed"

    def mark(self, pod: Object, gang: Gang, index: int) -> None:
        labels = {"pod-group-name": gang.name, "pod-group-pod-index": str(index)}
        annotations = {"pod-group-total-count": str(gang.size), "pod-group-serving": "true"}
        for field, marks in ("labels", labels), ("annotations", annotations):
            pod["metadata"][field] |= {f"kueue.x-k8s.io/{name}": v for name, v in marks.items()}
        pod["metadata"]["labels"].setdefault("kueue.x-k8s.io/queue-name", gang.queue or "default")


def _schedule_by(pod: Object, scheduler: str) -> None:
    if pod["spec"].get("schedulerName", "default-scheduler") == "default-scheduler":
        pod["spec"]["schedulerName"] = scheduler


PROVIDERS = {"Default": _Default(), "Volcano": _Volcano(), "KAI": _Kai(), "Kueue": _Kueue()}
