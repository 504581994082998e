"""Payloads between two real pods whose agents are Guaranteed, and two with no such limit."""

import subprocess
from collections.abc import Iterator
from functools import partial

from bench import report
from bench.control.site import Cluster, Object, cluster, pipeline, template
from bench.samples import Samples, Turns, take_turns
from bench.targets import Target, at_least

_LIMITS = {"cpu": "750m", "memory": "256Mi"}  # of the programs, in both pipelines
_GUARANTEED, _FREE = "guaranteed", "unlimited"
_CASES = {  # the size, and how many
    "4 of 64 MiB": (64 << 20, 4),
    "60 of 64 MiB": (64 << 20, 60),
    "5,000 of 4 KiB": (4 << 10, 5000),
}
_PUT = """import stagewire; wire, data = stagewire.connect(), bytes(range(256)) * ({0} // 256)
for key in range({1}):
    wire.put("b", str(key), data)
    if key + 1 == min({1}, 4): print(flush=True)"""
_GET = """import stagewire, time; wire = stagewire.connect(); began = time.monotonic()
for key in range({1}): assert len(wire.get("a", str(key))) == {0}
print(time.monotonic() - began)"""
_MEASURE = "seconds to get"


def measure(_: object, count: int, samples: Samples) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with cluster(nodes=2) as site:
        site.install()
        site.create(_pipeline(_GUARANTEED, _LIMITS), _pipeline(_FREE, {"cpu": "10m"}))
        site.kubectl("wait", "--for=condition=Ready", "spl", "--all", "--timeout=180s")
        classes = {pod["status"]["qosClass"] for pod in site.get("pods", f"-l{_of(_GUARANTEED)}")}
        assert classes == {"Guaranteed"}
        turns: list[Turns] = [
            {c: partial(_turn, site, n, c) for c in _CASES} for n in (_GUARANTEED, _FREE)
        ]
        take_turns(turns, count, samples)


def targets() -> Iterator[Target]:
    for case in _CASES:
        what = f"`get`, {case}: speed in Guaranteed pods ÷ with no limit on the agents"
        yield at_least(what, 0.9, (_MEASURE, _FREE, case), (_MEASURE, _GUARANTEED, case))


def markdown(samples: Samples) -> str:
    rows = (
        [name.capitalize(), *(f"{samples.median(_MEASURE, name, case):.3g}" for case in _CASES)]
        for name in (_GUARANTEED, _FREE)
    )
    return report.section("Seconds", ["Agents", *_CASES], rows)


def _pipeline(name: str, requests: Object) -> Object:
    ends = [template("import signal; signal.pause()", nodeName=f"node{n}") for n in (1, 2)]
    for end in ends:
        end["spec"]["containers"][0]["resources"] = {"requests": requests, "limits": _LIMITS}
    document = pipeline(name, *({"template": end} for end in ends))
    document["spec"]["edges"][0]["payloadSize"] = "65Mi"
    if name == _FREE:
        document["spec"]["agent"] = {"resources": {"limits": {"cpu": 64}}}
    return document


def _of(name: str) -> str:
    return f"stagewire.dev/pipeline={name}"


def _turn(site: Cluster, name: str, case: str, samples: Samples) -> None:
    sender, receiver = (pod["metadata"]["name"] for pod in site.get("pods", f"-l{_of(name)}"))
    put, get = (("--", "python", "-c", each.format(*_CASES[case])) for each in (_PUT, _GET))
    argv = site.command("kubectl", "exec", sender, *put)
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as putting:
        assert putting.stdout is not None
        putting.stdout.readline()
        samples.add((_MEASURE, name, case), [float(site.kubectl("exec", receiver, *get))])
