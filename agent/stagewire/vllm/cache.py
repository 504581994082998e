"""A worker's view of vLLM's KV cache: the pages of a shard, and clearing a block's unused slots."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from stagewire.codec.pages import Pages
from stagewire.vllm.params import Rank

# Writes zeros to these slots of one layer's cache, for a back end with a layout of its own.
SlotClearer = Callable[[torch.Tensor], None]


class Layer(NamedTuple):
    cache: torch.Tensor  # (kernel blocks, heads, slots, content), with any strides
    clear_slots: SlotClearer | None = None


class Group:
    """The layers that share one block table."""

    def __init__(self, layers: Sequence[Layer], num_blocks: int, block_size: int) -> None:
        distinct = list({layer.cache.data_ptr(): layer for layer in layers}.values())
        self.block_size = block_size
        self._clearers = [layer.clear_slots for layer in distinct if layer.clear_slots]
        by_block = (torch.unflatten(layer.cache, 0, (num_blocks, -1)) for layer in distinct)
        # Each is (blocks, layers, kernel blocks in a block, heads, slots, content).
        self.stacks = [_stack(run) for run in _runs(by_block)]

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """As in a Geometry."""
        return [(stack.shape[3], stack[0, :, :, 0].nbytes) for stack in self.stacks]

    @property
    def structure(self) -> list[object]:
        """All that must be equal in another worker's, whatever its share of the heads."""
        return [(str(s.dtype), *s.shape[1:3], *s.shape[4:]) for s in self.stacks]

    def pages(self, blocks: Sequence[int], rank: Rank, shard: int, shards: int) -> Pages:
        views = [stack[:, :, :, rank.heads(shard, shards, stack.shape[3])] for stack in self.stacks]
        return Pages(views, blocks)

    @torch.inference_mode()
    def clear(self, block: int, used: int) -> None:
        """Zero the slots after the first `used`, which hold whatever an earlier request left."""
        if self._clearers:
            slots = torch.arange(block * self.block_size + used, (block + 1) * self.block_size)
            for clear_slots in self._clearers:
                clear_slots(slots)
            return
        for stack in self.stacks:
            kernel_block, slot = divmod(used, stack.shape[4])
            bits = stack[block].view(torch.uint8)  # not every dtype can be filled
            bits[:, kernel_block, :, slot:].zero_()
            bits[:, kernel_block + 1 :].zero_()


def _runs(caches: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Layers that lie evenly spaced in one allocation, so that one copy can serve them all."""
    runs: list[list[torch.Tensor]] = []
    for cache in caches:
        if runs and _continues(runs[-1], cache):
            runs[-1].append(cache)
        else:
            runs.append([cache])
    return runs


def _continues(run: list[torch.Tensor], cache: torch.Tensor) -> bool:
    def kind(each: torch.Tensor) -> tuple[object, ...]:
        return each.untyped_storage().data_ptr(), each.dtype, each.shape, each.stride()

    step = cache.data_ptr() - run[-1].data_ptr()
    is_even = len(run) == 1 or step == run[1].data_ptr() - run[0].data_ptr()
    return kind(cache) == kind(run[0]) and step > 0 and is_even


def _stack(run: list[torch.Tensor]) -> torch.Tensor:
    first = run[0]
    if len(run) == 1:
        return first.unsqueeze(1)
    step = (run[1].data_ptr() - first.data_ptr()) // first.element_size()
    return first.as_strided((len(run), *first.shape), (step, *first.stride())).transpose(0, 1)
