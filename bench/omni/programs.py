"""Two stages with no model: real vLLM-Omni's chunk transfer adapter and KV transfer manager."""

import os
import queue
import random
import threading
import time
from collections.abc import Mapping, Sequence
from multiprocessing import resource_tracker
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from vllm_omni.data_entry_keys import CodesStruct, OmniPayloadStruct
from vllm_omni.distributed.omni_connectors.kv_transfer_manager import OmniKVTransferManager
from vllm_omni.distributed.omni_connectors.transfer_adapter import chunk_transfer_adapter

from bench.payloads import Case, Pattern, tensors_of
from stagewire.omni import register

_BLOCK = 16, 4, 128  # tokens, heads, and a head's size
_CHUNK_SECONDS = 60.0


def as_payload(multimodal_output: torch.Tensor, **_: object) -> Any:
    return OmniPayloadStruct(codes=CodesStruct(audio=multimodal_output))


class _Adapter(chunk_transfer_adapter.OmniChunkTransferAdapter):  # type: ignore[misc]
    """Notes when each chunk is ready for the scheduler, which would only see that at its step."""

    def __init__(self, config: Any) -> None:
        self.arrivals: queue.SimpleQueue[float] = queue.SimpleQueue()
        super().__init__(config)

    def _poll_single_request(self, entry: Any) -> bool:
        if has_arrived := super()._poll_single_request(entry):
            self.arrivals.put(time.monotonic())
        return bool(has_arrived)


class Stage:
    def __init__(self, number: int, pattern: Path, name: str, extra: Mapping[str, Any]) -> None:
        register()
        # SharedMemoryConnector's reader unlinks each segment, which would be reported as a leak.
        vars(resource_tracker).update(register=lambda *_: None, unregister=lambda *_: None)
        self._pattern = Pattern(pattern)
        self._requests: dict[str, Any] = {}
        self._sender: Mapping[str, Any] = {}
        extra = {**extra, "role": "receiver" if number else "sender"}
        model = SimpleNamespace(
            stage_id=number,
            async_chunk=True,
            worker_type="generation",
            stage_connector_config={"name": name, "extra": extra},
            custom_process_next_stage_input_func=f"{__name__}.as_payload",
        )
        scheduler = SimpleNamespace(max_num_seqs=64)
        self._adapter = _Adapter(SimpleNamespace(model_config=model, scheduler_config=scheduler))
        self._adapter.connector.stage_id = number  # the adapter needs it, and Mooncake's has none
        kv = {"connector_config": {"type": name, **extra}, "stage_id": number}
        kv |= {"omni_from_stage": "0", "omni_to_stage": "1"}
        kv |= {"need_recv_cache" if number else "need_send_cache": True}
        self._manager = OmniKVTransferManager.from_model_config(SimpleNamespace(omni_kv_config=kv))
        for connector in self._adapter.connector, self._manager.connector:
            if hasattr(connector, "pool"):  # as pinning it would
                connector.pool.zero_()

    def addresses(self) -> dict[str, Any]:
        """Of its connectors, as the head tells them to the next stage."""
        connectors = {"chunks": self._adapter.connector, "kv": self._manager.connector}
        return {
            use: connector.get_connection_info() if hasattr(connector, "zmq_port") else None
            for use, connector in connectors.items()
        }

    def meet(self, addresses: Mapping[str, Any]) -> None:
        self._sender = addresses

    def lower_priority(self, prefix: str) -> None:
        """Of the threads with such names, which spin while others move the bytes."""
        for thread in threading.enumerate():
            if thread.name.startswith(prefix) and thread.native_id:
                os.sched_setscheduler(thread.native_id, os.SCHED_IDLE, os.sched_param(0))

    def send_chunks(self, case: Case, numbers: Sequence[int]) -> None:
        """One for each of as many requests, once the receiver is polling, at any point of that."""
        chunks = [tensors_of(self._pattern.value(case, n))[0].view(torch.int64) for n in numbers]
        time.sleep(random.uniform(0.003, 0.008))
        self._began = time.monotonic()
        for request, chunk in zip(self._streams(case), chunks, strict=True):
            self._adapter.save_async(chunk.view(-1, 512), request)

    def began(self) -> float:
        return self._began

    def receive_chunks(self, case: Case, numbers: Sequence[int]) -> float:
        """When the last of them came."""
        for request in (requests := self._streams(case)):
            self._adapter.load_async(request)
        ended = max(self._adapter.arrivals.get(timeout=_CHUNK_SECONDS) for _ in requests)
        for request, number in zip(requests, numbers, strict=True):
            found = request.additional_information.pop("codes")["audio"]
            self._pattern.check(case, number, found.view(-1).view(torch.uint8))
        return ended

    def send_cache(self, case: Case, number: int) -> float:
        """The seconds that it took."""
        flat = tensors_of(self._pattern.value(case, number))
        blocks = [each.view(torch.bfloat16).view(-1, *_BLOCK) for each in flat]
        layers, count = list(zip(blocks[::2], blocks[1::2], strict=True)), len(blocks[0])
        finished = {_id(number): {"seq_len": count * _BLOCK[0], "block_ids": list(range(count))}}
        began = time.monotonic()
        self._manager.handle_finished_requests_kv_transfer(finished, layers, _BLOCK[0], "bfloat16")
        return time.monotonic() - began

    def receive_cache(self, case: Case, number: int) -> float:
        """The seconds that it took."""
        receive, began = self._manager.receive_kv_cache_for_request, time.monotonic()
        data, _ = receive(_id(number), sender_info=self._sender["kv"])
        seconds, layers = time.monotonic() - began, data["layer_blocks"]
        pairs = zip(layers["key_cache"], layers["value_cache"], strict=True)
        found = (each.view(-1).view(torch.uint8) for pair in pairs for each in pair)
        self._pattern.check(case, number, {str(at): each for at, each in enumerate(found)})
        return seconds

    def _streams(self, case: Case) -> list[Any]:
        if case.name not in self._requests:
            ids = (_id(f"{case.size}-{case.burst}-{at}") for at in range(case.burst))
            self._requests[case.name] = list(map(self._new_request, ids))
        return list(self._requests[case.name])

    def _new_request(self, id_: str) -> Any:
        request = SimpleNamespace(request_id=id_, external_req_id=id_, is_finished=lambda: False)
        request.resumable, request.num_computed_tokens = False, 0
        request.payload_sender_info = self._sender.get("chunks")
        return request


def _id(name: object) -> str:
    """SharedMemoryConnector makes a file of each key."""
    return f"stagewire-bench-{os.getppid()}-{name}"
