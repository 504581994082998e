"""What the operator tells a vLLM-Omni pod, from which the pod writes its deploy config."""

import msgspec

CONNECTOR_NAME = "StagewireConnector"
LAYOUT_VARIABLE = "STAGEWIRE_OMNI_LAYOUT"
CONFIG_FILE = "deploy.yaml"
IMAGE_PATH_FILE = "image-pythonpath"  # the value that the image gives PYTHONPATH
# A worker's state, as files beside those. Its preStop hook makes the last.
LOADING_FILE, SERVING_PREFIX, STOPPING_FILE = "loading", "serving-", "stopping"
LOADING_SECONDS = 1_000_000  # no limit, and still a valid count of milliseconds for ZMQ


class StageLayout(msgspec.Struct, frozen=True, array_like=True):
    id: int
    replicas: int  # that the head waits for as it starts; any more join later
    ranks: int
    devices: int  # in each pod; 0 leaves them as the base config has them


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    model: str
    stages: tuple[StageLayout, ...]
    edges: tuple[tuple[int, int], ...]
    base_config: str = ""  # by default, the model's own
    trust_remote_code: bool = False
    device_pools: tuple[tuple[int, int, str], ...] = ()  # edges whose receiver has one, and where
