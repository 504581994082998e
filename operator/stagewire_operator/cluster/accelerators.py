"""What a stage's first container needs in order to use its accelerators and RDMA cards."""

from stagewire_operator.api.spec import Accelerator
from stagewire_operator.cluster.containers import HOST, unset_in
from stagewire_operator.cluster.kinds import Object

_RESOURCES = {"NVIDIA": "nvidia.com/gpu", "Ascend": "huawei.com/Ascend910"}
_ASCEND_FILES = {
    "hccn": ("/etc/hccn.conf", "File"),
    "install": ("/etc/ascend_install.info", "File"),
    "driver": ("/usr/local/Ascend/driver", "Directory"),
}


def add_accelerators(spec: Object, accelerator: Accelerator, count: int) -> None:
    """Add the resource, toleration, variables and mounts, where the template lacks them."""
    container = spec["containers"][0]
    _request(spec, accelerator.resource_name or _RESOURCES[accelerator.type], count)

    # Never ASCEND_VISIBLE_DEVICES or NVIDIA_VISIBLE_DEVICES, which are the device plug-in's to set.
    if accelerator.type == "Ascend":
        address = unset_in(container, [HOST | {"name": "HCCL_IF_IP"}])
        container["env"] = [*address, *container.get("env", ())]

    add_shared_memory(spec)
    for name, (path, kind) in _ASCEND_FILES.items() if accelerator.type == "Ascend" else ():
        _mount(spec, name, path, {"hostPath": {"path": path, "type": kind}})


def add_rdma(spec: Object, resource: str) -> None:
    """Add the resource, and the capability with which a pool can be locked in memory."""
    _request(spec, resource, 1)
    context = spec["containers"][0].setdefault("securityContext", {})
    added = context.setdefault("capabilities", {}).setdefault("add", [])
    if "IPC_LOCK" not in added:
        added.append("IPC_LOCK")


def _request(spec: Object, resource: str, count: int) -> None:
    resources = spec["containers"][0].setdefault("resources", {})
    amount = resources.setdefault("limits", {}).setdefault(resource, str(count))
    resources.setdefault("requests", {}).setdefault(resource, amount)
    if all(each.get("key") != resource for each in spec.setdefault("tolerations", [])):
        spec["tolerations"].append({"key": resource, "operator": "Exists", "effect": "NoSchedule"})


def add_shared_memory(spec: Object) -> None:
    """Collective libraries, and vLLM's queues, need more than the 64 MB that a container has."""
    _mount(spec, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})


def _mount(spec: Object, name: str, path: str, source: Object) -> None:
    mounts = spec["containers"][0].setdefault("volumeMounts", [])
    shared = path == "/dev/shm" and spec.get("hostIPC")
    if not shared and all(mount.get("mountPath", "").rstrip("/") != path for mount in mounts):
        read_only = {"readOnly": True} if "hostPath" in source else {}
        mounts.append({"name": f"stagewire-{name}", "mountPath": path, **read_only})
        spec.setdefault("volumes", []).append({"name": f"stagewire-{name}", **source})
