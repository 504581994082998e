"""vLLM-Omni's connector contract, on Stagewire. Neither vLLM nor vLLM-Omni need be installed."""

import importlib.util
import sys

from stagewire.omni import orchestrator, polling
from stagewire.omni.connector import StagewireConnector
from stagewire.omni.importing import when_imported
from stagewire.protocol.omni import CONNECTOR_NAME

__all__ = ["StagewireConnector", "register"]


def register() -> None:
    """The plug-in's entry point, which vLLM and vLLM-Omni may each call several times."""
    if "vllm_omni" not in sys.modules and importlib.util.find_spec("vllm_omni") is None:
        return
    from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory

    if CONNECTOR_NAME not in OmniConnectorFactory.list_registered_connectors():
        OmniConnectorFactory.register_connector(CONNECTOR_NAME, StagewireConnector)
    when_imported(orchestrator.MODULE, orchestrator.follow_requests)
    when_imported(polling.MODULE, polling.wake_on_arrival)
