import os
import sys
from collections import Counter

import hypothesis
import pytest

from dev.shell import Unavailable

# The same cases on every run, and none fails for the machine being slow.
hypothesis.settings.register_profile(
    "steady",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("steady")

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's idle threads would spin
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # and so would numpy's, at each import
os.environ.setdefault("GOGC", "300")  # less collecting in kubectl and the namespace cluster

# For a parallel run. Each lane is one process, and the two that need a cluster have one each.
_SECOND_CLUSTER = {
    *("test_day_two", "test_examples", "test_omni", "test_problems", "test_runtime"),
    *("test_devices", "test_omni_serving", "test_upgrade", "test_vllm"),
}
# These make folders in /dev/shm, and some check that none is left.
_COMMANDS = (
    "test_bare",
    "test_cli",
    "test_doc",
    "test_installing",
    "test_laptop",
    "test_omni",
    "test_text",
    "test_vllm",
)


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, help="run seeded tests with no more seeds than this")


def pytest_configure():
    if sys.platform != "linux":
        raise pytest.UsageError("the tests need Linux; run them in a container or a VM")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("seeds")) is not None:
        items[:] = [item for item in items if _seed_of(item) < most]
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_lane_of(item.path)))
        if "root" in item.fixturenames:  # first, so that nothing is built for a skipped test
            item.fixturenames.sort(key=lambda name: name != "root")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("it needs a GPU; run `make gpu` on a machine that has one")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A test that this machine cannot run is skipped, unless SKIP_NOTHING is set."""
    report = yield
    lacks = call.excinfo and call.excinfo.errisinstance(Unavailable)
    if lacks and not os.environ.get("SKIP_NOTHING"):
        report.outcome = "skipped"
        report.longrepr = str(item.path), 0, f"Skipped: {call.excinfo.value}"
    # Some tests log lone surrogates, which xdist cannot send.
    report.sections = [(n, text.encode(errors="replace").decode()) for n, text in report.sections]
    return report


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip."""
    skipped = terminalreporter.stats.get("skipped", ())
    for reason, count in Counter(report.longrepr[2] for report in skipped).most_common():
        terminalreporter.line(f"SKIPPED [{count}] {reason.removeprefix('Skipped: ')}", yellow=True)


def _lane_of(path):
    if path.parent.name == "cluster":
        return "images" if path.stem in _SECOND_CLUSTER else "cluster"
    return (
        "commands" if path.parent.name == "process" and path.stem.startswith(_COMMANDS) else "rigs"
    )


def _seed_of(item):
    return item.callspec.params.get("seed", 0) if hasattr(item, "callspec") else 0
