"""What platform teams put on a namespace."""

import contextlib
import json

from tests.cluster.helpers import Refused, eventually, template

CARD = "example.com/card"
FIRST_UID = 1000700000
_POLICY = "admissionregistration.k8s.io/v1"
_USERS = """(object.spec.containers + object.spec.?initContainers.orValue([])).all(c,
  c.?securityContext.?runAsUser.orValue(
    object.spec.?securityContext.?runAsUser.orValue(0)) >= %d)"""


def thing(kind, name, version="v1", **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


def on_pods(kubectl):
    """The part of a webhook or a policy that selects this namespace's new pods."""
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods"],
    }
    return {"matchLabels": {"kubernetes.io/metadata.name": kubectl.namespace}}, [rule]


def within_range(pod):
    for container in pod["spec"]["containers"]:
        container["securityContext"]["runAsUser"] = FIRST_UID + 5
    return pod


def is_refused(kubectl, pod, words):
    try:
        kubectl.apply(thing("Pod", "probe", **pod), "--dry-run=server")
    except Refused as refusal:
        return words in str(refusal)
    return False


def would_refuse(kubectl, *command):
    with contextlib.suppress(Refused):
        kubectl(*command, "--dry-run=server")
        return False
    return True


@contextlib.contextmanager
def restrictions(kubectl):
    """A quota, a limit range, and a policy on users such as OpenShift has."""
    limits = {
        "type": "Container",
        "defaultRequest": {"cpu": "30m", "memory": "32Mi"},
        "default": {"cpu": "600m", "memory": "96Mi"},
        "min": {"cpu": "30m"},
        "max": {"cpu": "1", "memory": "1Gi"},
        "maxLimitRequestRatio": {"cpu": "20"},
    }
    hard = {"limits.cpu": "40", "limits.memory": "20Gi", "requests.cpu": "4", "pods": "30"}
    kubectl.apply(thing("LimitRange", "limits", spec={"limits": [limits]}))
    kubectl.apply(thing("ResourceQuota", "quota", spec={"hard": hard}))
    with policy(kubectl, "CREATE", _USERS % FIRST_UID, "a user is out of range"):
        eventually(lambda: is_refused(kubectl, template(), "a user is out of range"))
        eventually(lambda: not is_refused(kubectl, within_range(template()), ""))
        yield


@contextlib.contextmanager
def policy(kubectl, operation, expression, message, resources=("pods",)):
    """Refuses that operation in the namespace, unless the expression holds."""
    name, (namespace, (rule,)) = kubectl.namespace, on_pods(kubectl)
    anywhere = {"apiGroups": ["*"], "apiVersions": ["*"]}
    rules = [rule | anywhere | {"operations": [operation], "resources": list(resources)}]
    spec = {
        "matchConstraints": {"namespaceSelector": namespace, "resourceRules": rules},
        "validations": [{"expression": expression, "message": message}],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    kubectl.apply(thing("ValidatingAdmissionPolicy", name, _POLICY, spec=spec))
    kubectl.apply(thing("ValidatingAdmissionPolicyBinding", name, _POLICY, spec=binding))
    try:
        yield
    finally:
        kubectl("delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", name)


@contextlib.contextmanager
def cards(kubectl, *counts):
    """So many on each node, with no device behind them."""
    path, nodes = f"/status/capacity/{CARD.replace('/', '~1')}", kubectl.nodes()[: len(counts)]

    def change(node, **operation):
        patch = json.dumps([{"path": path, **operation}])
        kubectl("patch", "node", node, "--subresource=status", "--type=json", "--patch", patch)

    def allocatable():
        return [kubectl.get("node", node)["status"]["allocatable"].get(CARD) for node in nodes]

    for node, count in zip(nodes, counts, strict=True):
        change(node, op="add", value=str(count))
    try:
        eventually(lambda: allocatable() == list(map(str, counts)))
        yield
    finally:
        for node in nodes:
            change(node, op="remove")
