"""vLLM's KV connector, on Stagewire. `connector` gives the calls in order.

params     what prefill's reply tells decode: the chunks, shards and keys of one KV cache
identity   what must be equal on both sides, and what cannot be served at all
weights    digests of a model's files, and an adapter's
producer   prefill's scheduler          consumer   decode's scheduler
jobs       what a scheduler tells its workers
worker     a worker's puts and gets     cache      its views of vLLM's tensors
arguments  the flags of `vllm serve`, where a script starts it
reporter   load and events, for the operator       metrics    for vLLM's /metrics
"""

from typing import Any

__all__ = ["StagewireKVConnector"]


def __getattr__(name: str) -> Any:
    """Only the connector needs vLLM, so the other modules can be imported without it."""
    if name not in __all__:
        raise AttributeError(name)
    from stagewire.vllm.connector import StagewireKVConnector

    return StagewireKVConnector
