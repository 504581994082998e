"""A real two-node cluster with the chart installed. KEEP_CLUSTER=1 keeps it for next time."""

import os
import subprocess
import uuid

import pytest

from dev import clusters, images, vllm_cpu
from dev.nscluster import lifecycle
from dev.shell import Unavailable, alone
from tests.cluster import reading
from tests.cluster.helpers import CHART, OPERATOR_NAMESPACE, OPERATORS, Kubectl, eventually


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Each process of a parallel run has its own."""
    try:
        cluster = clusters.choose(
            "test" + os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw")
        )
    except Unavailable as reasons:
        raise Unavailable(f"it needs a cluster ({reasons})") from None
    images.build(images.STAGEWIRE)
    try:
        cluster.up()
        renewed = cluster.load(images.STAGEWIRE)
        system = Kubectl(cluster, OPERATOR_NAMESPACE)
        system.make_namespace()
        packaged = tmp_path_factory.mktemp("chart")
        system.helm("package", CHART, "--destination", packaged)
        system.install_chart(chart=next(packaged.iterdir()))
        if renewed and os.environ.get("KEEP_CLUSTER"):
            system("rollout", "restart", "deployment/stagewire")
        system("rollout", "status", "deployment/stagewire", "--timeout=120s")
        with reading.proxy(cluster):
            yield cluster
    finally:
        if not os.environ.get("KEEP_CLUSTER"):
            cluster.down()


@pytest.fixture(scope="session")
def examples_image(cluster):
    """It has torch and numpy."""
    images.build(images.EXAMPLES)
    cluster.load(images.EXAMPLES)
    return images.EXAMPLES.tag


@pytest.fixture(scope="session")
def vllm_image(cluster):
    """It has vLLM, vLLM-Omni and Mooncake, and no Stagewire."""
    vllm_cpu.install()
    images.build(images.VLLM)
    cluster.load(images.VLLM)
    return images.VLLM.tag


@pytest.fixture
def vllm_servers(vllm_image):
    """The same, for a test that starts servers. There is memory for only one such at a time."""
    with alone("vllm-servers"):
        yield vllm_image


@pytest.fixture
def system(cluster):
    return Kubectl(cluster, OPERATOR_NAMESPACE)


@pytest.fixture
def reinstall(system):
    """Changes the chart's values for one test."""

    def install(*values):
        system.install_chart(*values)
        system("rollout", "status", "deployment/stagewire", "--timeout=120s")
        eventually(
            lambda: not any("deletionTimestamp" in p["metadata"] for p in system.operators())
        )

    yield install
    install()


@pytest.fixture
def machine(cluster):
    """Runs a command inside a node, or `control`, which only the namespace cluster allows."""
    if cluster.kind != "namespaces":
        pytest.skip("it needs the namespace cluster; run it as root with CLUSTER=namespaces")

    def run(name, command):
        argv = [*lifecycle.inside(cluster.folder, name).split(), "sh", "-ec", command]
        return subprocess.check_output(argv, text=True)

    return run


@pytest.fixture
def namespaces(cluster, system):
    """Makes namespaces of the test's own."""
    made = []

    def make(profile="restricted"):
        made.append(kubectl := Kubectl(cluster, f"test-{uuid.uuid4().hex[:8]}"))
        kubectl.make_namespace(profile)
        return kubectl

    yield make
    for kubectl in made:
        print(kubectl("get", "stagewire,pods,events", "--output=wide"))  # shown if the test failed
        kubectl("delete", "namespace", kubectl.namespace, "--wait=false", "--ignore-not-found")
    log = system("logs", f"--selector={OPERATORS}", "--container=operator", "--tail=1000")
    print(*(line for line in log.splitlines() if " INFO " not in line), sep="\n")


@pytest.fixture
def kubectl(namespaces):
    """For a namespace that enforces the `restricted` profile."""
    return namespaces()


def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(420))
