"""How a pod of a `vllmOmni` pipeline is started."""

import msgspec

from stagewire.protocol.omni import CONFIG_FILE, LAYOUT_VARIABLE
from stagewire_operator.api.omni import API_PORT
from stagewire_operator.api.spec import VllmOmni
from stagewire_operator.plan.world import OmniPlan, PodPlan

COMMAND = ["vllm", "serve"]
_OWN_ADDRESS = "$(STAGEWIRE_HOST)"


def arguments(
    settings: VllmOmni, pod: PodPlan, folder: str, head_address: str, api_host: str = ""
) -> list[str]:
    """The arguments of `vllm serve`. The user's own come last, and so win.

    `folder` has the deploy config. With no `api_host`, the head's API listens on every interface.
    """
    assert pod.omni is not None
    flags = {
        "--deploy-config": f"{folder}/{CONFIG_FILE}",
        "--stage-id": pod.agent.ids[pod.stage],
        "--omni-master-address": _OWN_ADDRESS if pod.is_head else head_address,
        "--omni-master-port": pod.omni.master_port,
    }
    words = [str(word) for pair in flags.items() for word in pair]
    if pod.is_head:
        words += ["--host", api_host] if api_host else []
        words += ["--port", str(pod.ports[API_PORT.name])]
    else:
        words += ["--headless", "--omni-replica-address", _OWN_ADDRESS]
    return [literal(settings.model), "--omni", *words, *settings.args]


def layout_variable(omni: OmniPlan) -> dict[str, str]:
    return {LAYOUT_VARIABLE: msgspec.json.encode(omni.layout).decode()}


def literal(text: str) -> str:
    """Escape `$`, so that the kubelet expands no variable in the text."""
    return text.replace("$", "$$")
