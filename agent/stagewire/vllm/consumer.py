"""Decode's scheduler: it decides what to get, what to decline, and when to compute instead."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from stagewire.codec.pages import SKIP
from stagewire.vllm.identity import differences, prompt_digest
from stagewire.vllm.jobs import EVENTS, Job, Miss
from stagewire.vllm.params import Params
from stagewire.vllm.scheduler import Engine, InFlight, Recent, parent_of
from stagewire.vllm.worker import decline

log = logging.getLogger("vllm.stagewire")


@dataclass
class _Wanted:
    """A request whose KV cache has been neither asked for nor declined yet."""

    params: Params
    cached_tokens: int = 0  # in the prefix cache, when vLLM last looked


class Consumer:
    def __init__(self, engine: Engine, stage: str) -> None:
        self.jobs: list[Job] = []
        self._engine, self._stage = engine, stage
        self._wanted: dict[str, _Wanted] = {}
        self._receiving = InFlight(engine, "received")
        self._loaders: dict[str, Any] = {}  # by the params' id, the request that is getting it
        self._readers = Recent[str]()  # by the params' id, the request that got or declined it
        self._aborted: set[str] = set()

    def added(self, request: Any) -> None:
        given = request.kv_transfer_params
        if not (given and given.get("do_remote_prefill")):
            return
        try:
            params = Params.read(given)
        except msgspec.DecodeError as error:
            self._report(
                request.request_id, Miss("bad_params", f"its params are not ours: {error}")
            )
            return
        if request.abort_immediately:  # the API server has rejected it
            self._decline_all(request, params)
        elif params.prompt != prompt_digest(request, self._engine.adapters):
            # It is not declined, as another prompt of its batch may be the one.
            self._report(request.request_id, Miss("other_prompt", "prefill had another prompt"))
        elif miss := self._obstacle(request, params):
            self._decline_all(request, params)
            self._report(request.request_id, miss)
        else:
            self._wanted[request.request_id] = _Wanted(params)

    def external_tokens(self, request: Any, cached_tokens: int) -> int | None:
        """How many of its tokens will be received. None while a sample of its prompt receives."""
        if (wanted := self._wanted.get(request.request_id)) is None:
            return 0
        loader = self._loaders.get(wanted.params.id)
        if loader and loader.status.name == "WAITING_FOR_REMOTE_KVS":
            return None  # and then the prefix cache has all but its last block
        wanted.cached_tokens = cached_tokens
        missing: int = request.num_prompt_tokens - cached_tokens
        # The last token is computed in any case, for its logits. So are all, for their logprobs.
        is_useful = missing > 1 and not request.skip_reading_prefix_cache
        return missing if is_useful and self._readers.get(wanted.params.id) is None else 0

    def allocated(self, request: Any, tables: Sequence[list[int]], external_tokens: int) -> None:
        """A get consumes, so after this a request that is preempted computes its prompt."""
        if (wanted := self._wanted.pop(request.request_id, None)) is None:
            return
        params, engine = wanted.params, self._engine
        if not external_tokens:
            reader = self._readers.get(params.id)
            is_sample = reader and parent_of(reader) == parent_of(request.request_id) != ""
            # Samples share only whole blocks.
            expected = max(each.block_size for each in engine.managers) if is_sample else 1
            if reader and request.num_prompt_tokens - wanted.cached_tokens > expected:
                self._report(request.request_id, Miss("already_read", f"{reader} has had it"))
            self._decline_all(request, params)
            return
        blocks = {}
        for number, (group, start, end) in enumerate(params.chunks):
            first = max(start, wanted.cached_tokens // engine.managers[group].block_size)
            if first < end:
                blocks[number] = [SKIP] * (first - start) + tables[group][first:end]
        self._readers.set(params.id, request.request_id)
        self._loaders[params.id] = request
        self._decline(params, [n for n in range(len(params.chunks)) if n not in blocks])
        self.jobs.append(Job(request.request_id, params, blocks))
        chunks = [params.chunks[number] for number in blocks]
        size = engine.geometry.size_of(chunks, engine.ranks, params.shards)
        self._receiving.add(request.request_id, size)

    def received(self, request_ids: Collection[str], misses: Mapping[str, Miss]) -> None:
        for request_id in request_ids:
            self._receiving.end(request_id, request_id not in misses)
            if request_id in misses and request_id not in self._aborted:
                self._report(request_id, misses[request_id])
            self._aborted.discard(request_id)

    def finished(self, request: Any) -> None:
        if wanted := self._wanted.pop(request.request_id, None):
            self._decline_all(request, wanted.params)
        if request.request_id in self._receiving:
            self._aborted.add(request.request_id)
        if self._loaders:
            self._loaders = {
                id_: each for id_, each in self._loaders.items() if each is not request
            }

    def _obstacle(self, request: Any, params: Params) -> Miss | None:
        engine = self._engine
        if params.identity != engine.identity:
            what = differences(engine.identity, params.identity)
            return Miss("mismatch", f"prefill differs in its {what}")
        if params.too_large:
            return Miss("too_large", params.too_large)
        if params.shards % engine.ranks:
            cause = f"prefill did not know yet that decode has {engine.ranks} ranks"
            return Miss("mismatch", cause)
        needed = engine.needed_blocks(request.num_prompt_tokens)
        next_block = {group: blocks.start for group, blocks in enumerate(needed)}
        for group, start, end in params.chunks:
            next_block[group] = end if next_block.get(group) == start < end else -1
        if next_block != {group: blocks.stop for group, blocks in enumerate(needed)}:
            return Miss("failed", "prefill did not have every block; ask it for one token only")
        return None

    def _decline_all(self, request: Any, params: Params) -> None:
        if self._readers.get(params.id) is None:
            self._readers.set(params.id, request.request_id)
            self._decline(params, range(len(params.chunks)))

    def _decline(self, params: Params, chunks: Sequence[int]) -> None:
        if chunks:
            wire, keys = self._engine.wire, params.keys(chunks)
            wire.client.spawn(lambda _: decline(wire, self._stage, keys))

    def _report(self, request_id: str, miss: Miss) -> None:
        event, advice = EVENTS[miss.reason]
        detail = "".join(filter(str.isprintable, miss.detail))[:380]  # it may quote a client
        log.warning("computing the prompt of %r here: %s", request_id, detail)
        self._engine.stats.missed(miss.reason)
        self._engine.reporter.warn(event, f"a prompt was recomputed: {detail}; {advice}")
