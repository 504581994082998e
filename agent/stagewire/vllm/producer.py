"""Prefill's scheduler: when a request ends, it plans the puts and writes the reply's params."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Sequence
from typing import Any

from msgspec.structs import replace

from stagewire.units import format_size
from stagewire.vllm.identity import prompt_digest
from stagewire.vllm.jobs import Send
from stagewire.vllm.params import Params, count_shards, plan_chunks
from stagewire.vllm.scheduler import Engine, InFlight, Recent, parent_of

_COMPLETED = {"FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED"}


class Producer:
    def __init__(self, engine: Engine, stage: str) -> None:
        self.jobs: list[Send] = []
        self.sending = InFlight(engine, "sent")
        self._engine, self._stage = engine, stage
        welcome = engine.wire.client.welcome
        self._end = next(e for e in welcome.edges if (e.role, e.stage) == ("sender", stage))
        self._pod_ranks = welcome.place.ranks
        self._prefix_hits: dict[str, int] = {}  # in tokens
        self._by_parent = Recent[Params]()

    def tokens_in_budget(self) -> int:
        """About how many tokens of prompts can wait for decode."""
        engine = self._engine
        shards = min(engine.ranks, engine.heads)
        token_bytes = sum(
            engine.geometry.block_bytes(group, engine.ranks, shards) / manager.block_size
            for group, manager in enumerate(engine.managers)
        )
        return int(self._budget(shards) / shards / token_bytes)

    def looked_up(self, request: Any, cached_tokens: int) -> None:
        if _is_for_decode(request):
            self._prefix_hits.setdefault(request.request_id, cached_tokens)

    def finished(self, request: Any, tables: Sequence[list[int]]) -> tuple[bool, Params | None]:
        """Whether vLLM must keep the request's blocks until they are sent, and its params."""
        prefix_hit = self._prefix_hits.pop(request.request_id, 0)
        if not _is_for_decode(request) or request.status.name not in _COMPLETED:
            return False, None
        prompt = prompt_digest(request, self._engine.adapters)
        parent = parent_of(request.request_id)
        if (shared := self._by_parent.get(parent)) and shared.prompt == prompt:
            return False, shared  # the reply has one sample's params, and all are alike
        params = self._plan(request, tables, prompt, prefix_hit)
        if parent:
            self._by_parent.set(parent, params)
        if not params.chunks:
            return False, params
        blocks = {n: tables[c.group][c.start : c.end] for n, c in enumerate(params.chunks)}
        self.jobs.append(Send(request.request_id, params, blocks, request.num_computed_tokens))
        self.sending.add(request.request_id, self._size_of(params))
        return True, params

    def sent(self, request_ids: Collection[str], failed: Collection[str]) -> None:
        for request_id in request_ids:
            self.sending.end(request_id, request_id not in failed)

    def _plan(self, request: Any, tables: Sequence[list[int]], prompt: str, hit: int) -> Params:
        engine = self._engine
        receivers = engine.reporter.receiver_ranks(self._stage) or [engine.ranks]
        shards = count_shards(engine.heads, engine.ranks, receivers)
        # Block 0 stands for one that has left a sliding window, as after many tokens of output.
        held = [
            range(next((at for at in needed if table[at]), needed.stop), needed.stop)
            for needed, table in zip(
                engine.needed_blocks(request.num_prompt_tokens), tables, strict=True
            )
        ]
        largest = max(
            engine.geometry.block_bytes(g, engine.ranks, shards) for g in range(len(held))
        )
        chunks = plan_chunks(held, largest, [hit // each.block_size for each in engine.managers])
        nonce = secrets.token_hex(16)
        params = Params(engine.wire.id, nonce, prompt, engine.identity, shards, tuple(chunks))
        size, budget = self._size_of(params), self._budget(shards)
        if size <= budget:
            return params
        excess = f"it takes {format_size(size)}, and the edge's budget is {format_size(budget)}"
        return replace(params, chunks=(), too_large=excess)

    def _size_of(self, params: Params) -> int:
        return self._engine.geometry.size_of(params.chunks, self._engine.ranks, params.shards)

    def _budget(self, shards: int) -> int:
        """With an engine, each rank that sends has only its own share."""
        if not self._end.engine:
            return self._end.budget
        return self._end.engine_budget // self._pod_ranks * min(shards, self._engine.ranks)


def _is_for_decode(request: Any) -> bool:
    return bool((request.kv_transfer_params or {}).get("do_remote_decode"))
