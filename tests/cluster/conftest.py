"""A real two-node cluster with the chart installed. KEEP_CLUSTER=1 keeps it for next time."""

import os
import uuid

import pytest

from dev import ROOT, clusters, images
from dev.shell import Unavailable
from tests.cluster.helpers import OPERATOR_NAMESPACE, RESTRICTED, Kubectl


@pytest.fixture(scope="session")
def cluster():
    try:
        cluster = clusters.choose("test")
    except Unavailable as reasons:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no cluster: {reasons}")
    images.build(images.STAGEWIRE)
    try:
        cluster.up()
        renewed = cluster.load(images.STAGEWIRE)
        system = Kubectl(cluster, OPERATOR_NAMESPACE)
        system.make_namespace(RESTRICTED)
        system.helm("upgrade", "--install", "stagewire", ROOT / "charts/stagewire")
        if renewed and os.environ.get("KEEP_CLUSTER"):
            system("rollout", "restart", "deployment/stagewire")
        system("rollout", "status", "deployment/stagewire", "--timeout=120s")
        yield cluster
    finally:
        if not os.environ.get("KEEP_CLUSTER"):
            cluster.down()


@pytest.fixture
def system(cluster):
    return Kubectl(cluster, OPERATOR_NAMESPACE)


@pytest.fixture
def kubectl(cluster, system):
    """For a namespace of the test's own, which enforces the `restricted` profile."""
    kubectl = Kubectl(cluster, f"test-{uuid.uuid4().hex[:8]}")
    kubectl.make_namespace(RESTRICTED)
    yield kubectl
    print(kubectl("get", "stagewire,pods,events", "--output=wide"))  # shown if the test failed
    log = system("logs", "deployment/stagewire")
    print(*(line for line in log.splitlines()[-300:] if " INFO " not in line), sep="\n")
    kubectl("delete", "namespace", kubectl.namespace, "--wait=false", "--ignore-not-found")


def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(420))
