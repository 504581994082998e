"""What each of vLLM's attention back ends keeps inside a block."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from vllm import envs

from stagewire.vllm.cache import Group, Layer
from stagewire.vllm.reporter import refusal

# In these, a layer's tensor is what its shape says: (blocks, heads, slots, content).
_AS_SHAPED = {
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION"),
    *("TRITON_ATTN", "TRITON_ATTN_DIFFKV"),
    *("CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"),
}
_CPU = "CPU_ATTN"  # it orders each head of a block to suit the processor
_ASCEND = "AscendAttentionBackend"


def view_groups(
    vllm_config: Any, kv_cache_config: Any, caches: Mapping[str, Any]
) -> tuple[list[Group], str]:
    """Each KV cache group, and a name for the back ends that laid them out."""
    modules, groups, names = vllm_config.compilation_config.static_forward_context, [], set()
    for group in kv_cache_config.kv_cache_groups:
        layers = []
        for name in group.layer_names:
            backend, views = _view(modules[name], caches[name])
            names.add(backend)
            layers += views
        groups.append(Group(layers, kv_cache_config.num_blocks, group.kv_cache_spec.block_size))
    return groups, ", ".join(sorted(names))


def _view(module: Any, cache: Any) -> tuple[str, list[Layer]]:
    backend = module.get_attn_backend()
    name = backend.get_name()
    if name in _AS_SHAPED:
        return name, [Layer(cache)]
    if name == _CPU:
        return f"{name} for {module.isa}", [Layer(cache, partial(_clear_on_cpu, module, cache))]
    if backend.__name__ == _ASCEND and all(half.ndim == 4 for half in cache):  # keys, and values
        has_heads_first = envs.VLLM_KV_CACHE_LAYOUT in ("LBHNC", "HND")
        return _ASCEND, [Layer(half if has_heads_first else half.transpose(1, 2)) for half in cache]
    known = ", ".join(sorted([*_AS_SHAPED, _CPU]))
    raise refusal(
        f"the attention back end {backend.__name__}", f"set --attention-backend to one of {known}"
    )


def _clear_on_cpu(module: Any, cache: torch.Tensor, slots: torch.Tensor) -> None:
    zeros = torch.zeros(len(slots), cache.shape[1], module.head_size, dtype=module.dtype)
    module.impl.do_kv_cache_update(module, zeros, zeros, cache, slots)
