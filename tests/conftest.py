import hypothesis
import pytest

# The same cases on every run, and none fails for the machine being slow.
hypothesis.settings.register_profile(
    "steady",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("steady")

# For a parallel run. Each lane is one process, and the two that need a cluster have one each.
_SECOND_CLUSTER = {"test_examples.py", "test_omni.py", "test_runtime.py", "test_day_two.py"}


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, help="run seeded tests with no more seeds than this")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("seeds")) is not None:
        items[:] = [item for item in items if _seed_of(item) < most]
    for item in items:
        folder = item.path.parent.name
        second = folder == "unit" or (folder == "cluster" and item.path.name in _SECOND_CLUSTER)
        item.add_marker(pytest.mark.xdist_group("second" if second else folder))


def _seed_of(item):
    return item.callspec.params.get("seed", 0) if hasattr(item, "callspec") else 0
