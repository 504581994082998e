"""What the operator and the router of a `spec.vllm` pipeline agree on."""

PREFILL, DECODE, ROUTER = "prefill", "decode", "router"  # the stages
API_KEY = "VLLM_API_KEY"
WORKERS_PREFIX = "WORKERS_"  # of the variables that the router is given from prefill's template
LISTEN_VARIABLE = "STAGEWIRE_LISTEN"  # the router's address, unless it listens on every one
