"""The variables that a pod's programs get. STAGEWIRE_HOST is the executor's to add."""

import msgspec

from stagewire_operator.integrations import Site
from stagewire_operator.plan.world import PodPlan


def port_variable(name: str) -> str:
    return f"STAGEWIRE_PORT_{name.upper().replace('-', '_')}"


def stage_environment(pod: PodPlan, socket: str, leader_address: str) -> dict[str, str]:
    """The variables of a stage's containers. `leader_address` is for replicas of several pods."""
    ranks = {"STAGEWIRE_RANK_PORTS": ",".join(map(str, pod.rank_ports))}
    leader = {
        "STAGEWIRE_LEADER_ADDRESS": leader_address,
        "STAGEWIRE_LEADER_PORT": str(pod.leader_port),
    }
    return {
        "STAGEWIRE_SOCKET": socket,
        "STAGEWIRE_PIPELINE": pod.agent.pipeline,
        "STAGEWIRE_STAGE": pod.stage,
        "STAGEWIRE_REPLICA": str(pod.replica),
        "STAGEWIRE_REPLICA_ID": pod.replica_id,
        "STAGEWIRE_STAGE_ID": str(pod.agent.ids[pod.stage]),
        "STAGEWIRE_POD_INDEX": str(pod.index),
        "STAGEWIRE_PODS_PER_REPLICA": str(pod.size),
        "STAGEWIRE_RANKS": str(len(pod.rank_ports) or 1),
        **(ranks if pod.rank_ports else {}),
        **(leader if pod.leader else {}),
        **{port_variable(name): str(port) for name, port in pod.ports.items()},
    }


def site_of(pod: PodPlan, folder: str, head_address: str, listen: str = "") -> Site:
    if (registration := pod.registration) is None:
        return Site(pod.ports, folder, listen)
    port, layout = registration.master_port, registration.layout
    return Site(pod.ports, folder, listen, head_address, port, layout)


def agent_environment(
    pod: PodPlan, socket: str, secret_file: str, node_folder: str
) -> dict[str, str]:
    """The agent's variables. The executor must add STAGEWIRE_POD_UID."""
    return {
        **({"STAGEWIRE_NODE_FOLDER": node_folder} if pod.agent.transport.shared_memory else {}),
        "STAGEWIRE_SOCKET": socket,
        "STAGEWIRE_SECRET_FILE": secret_file,
        "STAGEWIRE_AGENT_CONFIG": msgspec.json.encode(pod.agent).decode(),
    }
