"""When one engine's KV cache is right for another: the same model, layout and prompt."""

from __future__ import annotations

import hashlib
import json
from array import array
from collections.abc import Iterator
from typing import Any

import torch
import vllm
from vllm.v1.kv_cache_interface import iter_layer_specs

from stagewire.vllm.reporter import refusal
from stagewire.vllm.weights import Adapters, model_digest

_SPECS = {"FullAttentionSpec", "MLAAttentionSpec", "SlidingWindowSpec"}
_QUANTIZATIONS = {"NONE", "FP8_PER_TENSOR"}
_ADVICE = {"ChunkedLocalAttentionSpec": "add --disable-hybrid-kv-cache-manager"}
_ONE_ENGINE = "serve this model with prefill and decode in one engine"


def check_supported(vllm_config: Any, kv_cache_config: Any) -> None:
    for what, advice in _unsupported(vllm_config, kv_cache_config):
        raise refusal(what, advice)


def _unsupported(vllm_config: Any, kv_cache_config: Any) -> Iterator[tuple[str, str]]:
    parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
    for kind in ("pipeline", "decode_context", "prefill_context"):
        if getattr(parallel, f"{kind}_parallel_size") > 1:
            flag = f"--{kind.replace('_', '-')}-parallel-size"
            yield f"{flag} above 1", "use --tensor-parallel-size"
    if parallel.nnodes_within_dp > 1 or parallel.distributed_executor_backend == "ray":
        yield "an engine that spans pods (--nnodes, or Ray)", "keep its ranks in one pod"
    for group in kv_cache_config.kv_cache_groups:
        for spec in iter_layer_specs(group.kv_cache_spec):
            if (kind := type(spec).__name__) not in _SPECS:
                yield f"layers with a {kind}", _ADVICE.get(kind, _ONE_ENGINE)
            elif spec.kv_quant_mode.name not in _QUANTIZATIONS:
                yield f"--kv-cache-dtype {cache.cache_dtype}", "use auto or fp8"
            elif spec.tokens_per_state != 1 or spec.num_heads != spec.num_kv_heads:
                yield "a KV cache that packs several tokens or heads together", _ONE_ENGINE


def engine_identity(vllm_config: Any, kv_cache_config: Any) -> dict[str, str]:
    """By names that an event can give. The workers add what only they know."""
    model, groups = vllm_config.model_config, kv_cache_config.kv_cache_groups
    config = _without_private(model.hf_config.to_dict())
    # With LongRoPE, the longest length that an engine serves chooses the positions' factors.
    is_long = "longrope" in str(config) and model.max_model_len
    return {
        "weights": model_digest(model, vllm_config.load_config),
        "model config": digest([config, is_long]),
        "dtype": str(model.dtype),
        "quantization": str(model.quantization),
        "KV cache dtype": str(vllm_config.cache_config.cache_dtype),
        "KV cache layout": str(kv_cache_config.kv_cache_layout),
        "block size": str([group.kv_cache_spec.block_size for group in groups])[:200],
        "layers": digest([group.layer_names for group in groups]),
        "vLLM version": vllm.__version__,
    }


def differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    return ", ".join(f"{name} ({theirs.get(name)} there, {ours.get(name)} here)" for name in names)


def prompt_digest(request: Any, adapters: Adapters) -> str:
    """Of all that decides the prompt's KV cache, or who may share it."""
    media = [(each.identifier, each.mm_position.offset) for each in request.mm_features]
    adapter = request.lora_request and adapters.digest(request.lora_request)
    found = hashlib.sha256(json.dumps([media, adapter, request.cache_salt]).encode())
    found.update(array("q", request.all_token_ids[: request.num_prompt_tokens]))
    if request.prompt_embeds is not None:
        found.update(request.prompt_embeds.cpu().contiguous().view(torch.uint8).numpy())
    return found.hexdigest()[:32]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:12]


def _without_private(config: Any) -> Any:
    """Such as `_name_or_path`, which differs with where the model is mounted."""
    if not isinstance(config, dict):
        return config
    public = sorted((key for key in config if not str(key).startswith("_")), key=str)
    return {str(key): _without_private(config[key]) for key in public}
