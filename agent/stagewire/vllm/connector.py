"""The class that vLLM builds: once for its scheduler, and once for each worker.

At the start, each worker gets `register_kv_caches`, and the scheduler is told their Geometry.
Then, for each request:

    prefill's scheduler   request_finished_all_groups   keeps the blocks; the reply has the params
    its workers           bind_connector_metadata       start the puts
                          get_transfer_results          they are in the pool: the blocks are freed
    decode's scheduler    on_new_request                checks the params
                          get_num_new_matched_tokens    all that its prefix cache lacks
                          update_state_after_alloc      declines the rest
    its workers           bind_connector_metadata       start the gets
                          get_transfer_results          the request runs, or computes its prompt
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)

from stagewire.protocol.address import REPLICA_EDGE
from stagewire.vllm.consumer import Consumer
from stagewire.vllm.identity import check_supported, digest, engine_identity
from stagewire.vllm.jobs import Job, Miss, Send
from stagewire.vllm.layers import view_groups
from stagewire.vllm.metrics import PromMetrics, Stats
from stagewire.vllm.params import Geometry, Rank
from stagewire.vllm.producer import Producer
from stagewire.vllm.reporter import Reporter, refusal
from stagewire.vllm.scheduler import Engine
from stagewire.vllm.worker import Worker
from stagewire.wire import Wire, connect

log = logging.getLogger("vllm.stagewire")


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    geometry: Geometry


@dataclass
class Step(KVConnectorMetadata):
    sends: list[Send] = field(default_factory=list)
    receives: list[Job] = field(default_factory=list)


@dataclass
class Failures(KVConnectorWorkerMetadata):
    by_request: dict[str, Miss]

    def aggregate(self, other: Failures) -> Failures:
        return Failures(other.by_request | self.by_request)


class StagewireKVConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, kv_cache_config)
        if role is KVConnectorRole.SCHEDULER:
            # The scheduler reads this next. With vLLM's default, a lost cache is an HTTP 500.
            self._kv_transfer_config.kv_load_failure_policy = "recompute"
        self._ranks: int = vllm_config.parallel_config.tensor_parallel_size
        self._requests: dict[str, Any] = {}  # all that the scheduler has not finished
        self._failures: dict[str, Miss] = {}  # until the scheduler has them, or they have ended
        self._wire: Wire | None = None
        self._engine: Engine | None = None
        self._producer: Producer | None = None
        self._consumer: Consumer | None = None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> PromMetrics:
        return PromMetrics(*arguments)

    def shutdown(self) -> None:
        if self._engine:
            self._engine.reporter.stop()
        if self._wire:
            self._wire.close()

    def _connect(self, rank: int) -> Wire:
        wire = self._wire = connect(rank=rank)
        config = self._kv_transfer_config
        self._to = _other_end(wire, config, "sender", "to") if config.is_kv_producer else ""
        self._from = _other_end(wire, config, "receiver", "from") if config.is_kv_consumer else ""
        if not (self._to or self._from):
            raise refusal(f"stage {wire.stage}, which has no edge", "add one to spec.edges")
        return wire

    # In the scheduler

    def set_xfer_handshake_metadata(self, metadata: dict[int, Handshake]) -> None:
        config, geometry, wire = self._vllm_config, metadata[0].geometry, self._connect(rank=0)
        managers = list(self._kv_cache_manager.coordinator.single_type_managers)
        for manager in managers:
            # Decode computes the last token again, whose window starts one before the next one's.
            if hasattr(manager, "extra_retained_tokens"):
                manager.extra_retained_tokens = max(1, manager.extra_retained_tokens)
        # A rank with one head may share it with others.
        whole = 1 if config.model_config.use_mla else config.model_config.get_total_num_kv_heads()
        engine = self._engine = Engine(
            wire=wire,
            reporter=Reporter(wire, self._ranks, self._count_requests),
            ranks=self._ranks,
            heads=geometry.heads * self._ranks if geometry.heads > 1 else min(whole, self._ranks),
            geometry=geometry,
            identity=engine_identity(config, self._kv_cache_config) | geometry.identity,
            managers=managers,
        )
        self._consumer = Consumer(engine, self._from) if self._from else None
        if self._to:
            self._producer = Producer(engine, self._to)
            tokens, longest = self._producer.tokens_in_budget(), config.model_config.max_model_len
            log.log(
                logging.INFO if tokens >= longest else logging.WARNING,
                "The edge to %s has room for %d tokens of KV cache, and a prompt may have %d."
                " Decode computes one that does not fit; the edge's payloadSize sets the room",
                *(self._to, tokens, longest),
            )

    def on_new_request(self, request: Any) -> None:
        self._requests[request.request_id] = request
        if not isinstance(request.kv_transfer_params, dict):  # they would stop vLLM's scheduler
            request.kv_transfer_params = None
        if self._consumer:
            self._consumer.added(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self._producer:
            self._producer.looked_up(request, num_computed_tokens)
        count = (
            self._consumer.external_tokens(request, num_computed_tokens) if self._consumer else 0
        )
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._consumer:
            self._consumer.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        step = Step()
        if self._producer:
            step.sends, self._producer.jobs = self._producer.jobs, []
        if self._consumer:
            step.receives, self._consumer.jobs = self._consumer.jobs, []
        return step

    def update_connector_output(self, connector_output: Any) -> None:
        if failures := connector_output.kv_connector_worker_meta:
            self._failures = failures.by_request | self._failures
        sent = connector_output.finished_sending or set()
        received = connector_output.finished_recving or set()
        if self._producer:
            self._producer.sent(sent, self._failures)
        if self._consumer:
            self._consumer.received(received, self._failures)
        for request_id in self._failures.keys() & (sent | received):
            del self._failures[request_id]

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._requests.pop(request.request_id, None)
        if self._consumer:
            self._consumer.finished(request)
        if not self._producer:
            return False, None
        keeps_blocks, params = self._producer.finished(request, block_ids)
        return keeps_blocks, params.for_reply() if params else None

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def has_pending_block_frees(self) -> bool:
        return bool(self._producer and self._producer.sending)

    def get_kv_connector_stats(self) -> Stats | None:
        if self._engine is None or self._engine.stats.is_empty():
            return None
        stats, self._engine.stats = self._engine.stats, Stats()
        return stats

    def _count_requests(self) -> tuple[int, int]:
        """The queued and the executing. One whose blocks are still being sent is executing."""
        requests = list(self._requests.values())
        running = sum(request.status.name == "RUNNING" for request in requests)
        return len(requests) - running, running + self.has_pending_block_frees()

    # In each worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        groups, backends = view_groups(self._vllm_config, self._kv_cache_config, kv_caches)
        rank = Rank(get_tensor_model_parallel_rank(), self._ranks)
        device = groups[0].stacks[0].device  # whose index also tells data-parallel ranks apart
        wire = self._connect(rank.number if device.index is None else device.index)
        self._worker = Worker(wire, groups, rank)
        structure = digest([group.structure for group in groups])
        identity = {"attention back end": backends, "KV cache shape": structure}
        self._geometry = Geometry([group.sizes for group in groups], identity)

    def get_handshake_metadata(self) -> Handshake:
        return Handshake(self._geometry)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """Transfers start here, and not in `start_load_kv`, which follows the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        self._worker.send(self._to, connector_metadata.sends)
        self._worker.receive(self._from, connector_metadata.receives)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        self._worker.abort(finished_req_ids)
        sent, received = self._worker.take_sent(), self._worker.take_received()
        self._failures |= {id_: miss for id_, miss in (sent | received).items() if miss}
        failed = {request_id for request_id, miss in received.items() if miss}
        return KVConnectorTransferResults(set(sent), set(received), failed)

    def build_connector_worker_meta(self) -> Failures | None:
        failures, self._failures = self._failures, {}
        return Failures(failures) if failures else None

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Nothing to do: no forward pass waits for a transfer, here or in the next three."""

    def wait_for_layer_load(self, layer_name: str) -> None: ...

    def save_kv_layer(self, layer_name: str, kv_layer: Any, *args: Any, **kwargs: Any) -> None: ...

    def wait_for_save(self) -> None: ...


def _other_end(wire: Wire, config: Any, role: str, setting: str) -> str:
    """The stage at the other end of this one's edge in a direction. `kv_both` may have none."""
    ends = wire.client.welcome.edges
    stages = [end.stage for end in ends if end.role == role and end.stage != REPLICA_EDGE]
    chosen = config.kv_connector_extra_config.get(setting)
    if chosen in stages or (chosen is None and len(stages) == 1):
        return str(chosen or stages[0])
    if chosen is None and not stages and config.kv_role == "kv_both":
        return ""
    raise refusal(
        f"{config.kv_role} in stage {wire.stage}, which has edges {setting} {stages}",
        f'give it one such edge, or name one as "{setting}" in kv_connector_extra_config',
    )
