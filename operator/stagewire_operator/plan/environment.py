"""The variables that a pod's programs get. STAGEWIRE_HOST is the executor's to add."""

import msgspec

from stagewire_operator.plan.world import PodPlan


def stage_environment(pod: PodPlan, socket: str) -> dict[str, str]:
    own_ports = {name.upper().replace("-", "_"): port for name, port in pod.ports.items()}
    return {
        "STAGEWIRE_SOCKET": socket,
        "STAGEWIRE_PIPELINE": pod.agent.pipeline,
        "STAGEWIRE_STAGE": pod.stage,
        "STAGEWIRE_REPLICA": str(pod.replica),
        **{f"STAGEWIRE_PORT_{name}": str(port) for name, port in own_ports.items()},
    }


def agent_environment(
    pod: PodPlan, socket: str, secret_file: str, node_folder: str
) -> dict[str, str]:
    """The agent also needs STAGEWIRE_POD_UID."""
    return {
        **({"STAGEWIRE_NODE_FOLDER": node_folder} if pod.agent.transport.shared_memory else {}),
        "STAGEWIRE_SOCKET": socket,
        "STAGEWIRE_SECRET_FILE": secret_file,
        "STAGEWIRE_AGENT_CONFIG": msgspec.json.encode(pod.agent).decode(),
    }
