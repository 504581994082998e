"""What users write and read: the resources' types, their rules, and the CRDs made from both."""

GROUP = "stagewire.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

PIPELINE_LABEL = f"{GROUP}/pipeline"
STAGE_LABEL = f"{GROUP}/stage"
REPLICA_LABEL = f"{GROUP}/replica"
REPLICA_ID_LABEL = f"{GROUP}/replica-id"
POD_INDEX_LABEL = f"{GROUP}/pod-index"
SET_LABEL = f"{GROUP}/set"
GANG_LABEL = f"{GROUP}/gang"
UNPLACED_LABEL = f"{GROUP}/unplaced"  # until all of the pod's gang have nodes
HOST_NETWORK_LABEL = f"{GROUP}/host-network"

RESTART_PREFIX = f"restart.{GROUP}/"  # and a stage: an annotation whose change replaces its pods
RENEWAL_ANNOTATION = f"{GROUP}/renew-secret"  # whose change renews the Secret
PROMOTED_ANNOTATION = f"{GROUP}/promoted"
PLAN_ANNOTATION = f"{GROUP}/plan"
REPLICA_ID_MARK = "$(STAGEWIRE_REPLICA_ID)"  # filled in, in a template's labels and annotations

AGENT_CONTAINER = "stagewire-agent"
POOL_VOLUME = "stagewire-pool"
SECRET_VOLUME = "stagewire-secret"
NODE_CONTAINER = NODE_VOLUME = "stagewire-node"
ENGINE_CONTAINER = "stagewire-engine"
PLUGIN_CONTAINER = PLUGIN_VOLUME = "stagewire-plugin"
CONFIG_CONTAINER = "stagewire-config"
GANG_CONTAINER = GANG_VOLUME = "stagewire-gang"
RESERVED_NAMES = {
    *(AGENT_CONTAINER, NODE_CONTAINER, ENGINE_CONTAINER, PLUGIN_CONTAINER, CONFIG_CONTAINER),
    *(GANG_CONTAINER, POOL_VOLUME, SECRET_VOLUME),
}


class InvalidSpec(Exception):
    """The message names each field that is wrong, and the fix."""
