"""The processes of vLLM-Omni with no model: upstream's own code on real vLLM, driven by a test.

It imports nothing of Stagewire. The connector comes in as a plug-in, by the name in the config.
"""

import asyncio
import hashlib
import threading
import time
from types import SimpleNamespace

import janus
import torch
from vllm_omni.config import stage_config
from vllm_omni.data_entry_keys import CodesStruct, MetaStruct, OmniPayloadStruct
from vllm_omni.distributed.omni_connectors import kv_transfer_manager
from vllm_omni.distributed.omni_connectors.transfer_adapter import chunk_transfer_adapter
from vllm_omni.distributed.omni_connectors.utils import initialization
from vllm_omni.plugins import load_omni_general_plugins
from vllm_omni.worker_v2.omni_data_plane import OmniRunnerDataPlane

load_omni_general_plugins()  # before the orchestrator is imported, as `vllm serve` does

from vllm_omni.engine import duplex_orchestrator, messages, orchestrator  # noqa: E402
from vllm_omni.engine.duplex.contracts import DuplexFence  # noqa: E402

HEADS, HEAD_SIZE, BLOCK = 8, 128, 16


def load_config(path, platform):
    deploy = stage_config._apply_platform_overrides(stage_config.load_deploy_config(path), platform)
    resolved = stage_config.resolve_deploy_yaml(path)
    return deploy, initialization.load_omni_transfer_config(config_dict=resolved)


def kv_layer(layer, tokens):
    """Keys and values, in blocks."""
    count = 2 * tokens * HEADS * HEAD_SIZE
    bits = torch.arange(layer, layer + count, dtype=torch.int32).remainder_(30011).short()
    return bits.view(torch.bfloat16).view(2, tokens // BLOCK, BLOCK, HEADS, HEAD_SIZE)


def chunk(request, number):
    seed = int.from_bytes(hashlib.sha256(f"{request} {number}".encode()).digest()[:4], "little")
    rows = 512 if number % 10 == 9 else 1  # mostly 4 KiB, and now and then 2 MiB
    return torch.randint(1 << 40, (rows, 512), generator=torch.Generator().manual_seed(seed))


def next_stage_input(transfer_manager, multimodal_output, request, is_finished=False):
    """A model's hook, which makes the payload."""
    codes = CodesStruct(audio=multimodal_output["audio"]) if multimodal_output else None
    return OmniPayloadStruct(codes=codes, meta=MetaStruct(finished=torch.tensor(is_finished)))


def _until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "upstream's caller never got it"
        time.sleep(0.001)
    return result


def _request(id_, finished=False, **fields):
    return SimpleNamespace(
        **dict.fromkeys(("request_id", "req_id", "external_req_id"), id_),
        **dict.fromkeys(("num_computed_tokens", "num_output_placeholders"), 0),
        **{name: [] for name in ("prompt_token_ids", "output_token_ids", "all_token_ids")},
        resumable=False,
        is_finished=lambda: finished,
        **fields,
    )


class Head:
    """The orchestrator, with no stages of its own to submit requests to."""

    def __init__(self):
        self._sessions, started = {}, threading.Event()

        async def run():
            self._loop, self._requests = asyncio.get_running_loop(), janus.Queue()
            queues = self._requests.async_q, janus.Queue().async_q, janus.Queue().async_q
            self._orchestrator = orchestrator.Orchestrator(*queues, [])
            self._orchestrator.session_manager = self._sessions  # a real one needs a model
            started.set()
            await self._orchestrator.run()

        threading.Thread(target=asyncio.run, args=[run()], daemon=True).start()
        assert started.wait(60)

    def admit(self, request, parent=None):
        state = orchestrator.OrchestratorRequestState(request_id=request)
        self._orchestrator.request_states[request] = state
        if parent:
            self._orchestrator._cfg_tracker.register_companion(parent, "cfg_text", request)

    def admit_to_session(self, request, session):
        self._sessions.setdefault(session, SimpleNamespace(epoch=0))
        self._orchestrator.request_states[request] = (
            duplex_orchestrator.DuplexOrchestratorRequestState(
                request_id=request, session_owned=True, fence=DuplexFence(session)
            )
        )

    def interrupt(self, session):
        self._sessions[session].epoch += 1

    def abort(self, request):
        """As when its client disconnects."""
        self._requests.sync_q.put(messages.AbortRequestMessage(request_ids=[request]))

    def finish(self, request):
        if (tracker := self._orchestrator._cfg_tracker).is_companion(request):
            tracker.on_companion_completed(request)
        ending = self._orchestrator._cleanup_request_ids([request])
        asyncio.run_coroutine_threadsafe(ending, self._loop).result()


class StageProcess:
    def __init__(self, config_path, stage_id, platform="cuda"):
        self._id = stage_id
        self.deploy, self._transfer = load_config(config_path, platform)
        self._callers = {}

    def send_kv(self, request, layers, tokens, rank=0):
        manager = self._kv_manager(need_send_cache=True)
        share = HEADS // manager.tp_topology.source_tp_size
        heads = slice(rank * share, (rank + 1) * share)
        caches = [tuple(kv_layer(layer, tokens)[..., heads, :]) for layer in range(layers)]
        finished = {request: {"seq_len": tokens, "block_ids": list(range(tokens // BLOCK))}}
        manager.handle_finished_requests_kv_transfer(finished, caches, BLOCK, "bfloat16")

    def receive_kv(self, request, layers, tokens, rank=0, sender_info=None):
        """How many bytes came, all of which were right."""
        manager = self._kv_manager(need_recv_cache=True)
        data, _ = manager.receive_kv_cache_for_request(request, sender_info=sender_info)
        share, size = HEADS // manager.tp_topology.target_tp_size, 0
        for layer in range(layers):
            whole = kv_layer(layer, tokens).flatten(1, 2)[:, :, rank * share : (rank + 1) * share]
            for name, expected in zip(("key_cache", "value_cache"), whole, strict=True):
                found = data["layer_blocks"][name][layer]
                assert torch.equal(found.view(torch.int16), expected.view(torch.int16))
                size += found.nbytes
        return size

    def send_chunks(self, caller, request, count):
        self._send(caller, request, (chunk(request, number) for number in range(count)))

    def receive_chunks(self, caller, request, sender_info=None, forward=False):
        """How many came, all of which were right."""
        receive = self._from_adapter if caller == "adapter" else self._from_plane
        found = list(
            receive(self._caller(caller), _request(request, payload_sender_info=sender_info))
        )
        assert all(torch.equal(each, chunk(request, number)) for number, each in enumerate(found))
        if forward:
            self._send(caller, request, found)
        return len(found)

    def connector(self, caller):
        """Its class and config, and how it has fared."""
        connector = self._caller(caller).connector
        return type(connector).__module__, connector.config, connector.health()

    def is_woken_by_arrivals(self):
        return type(self._caller("adapter")._recv_cond).__module__ == "stagewire.omni.polling"

    def delivery_timeout(self):
        """After which the runner's data plane stops its stage, if a put is still waiting."""
        return self._caller("plane")._delivery_manager.delivery_timeout_s

    def _send(self, name, request, chunks):
        caller = self._caller(name)
        if name == "adapter":
            for each in chunks:
                caller.save_async({"audio": each}, _request(request))
            caller.save_async(None, _request(request, finished=True))
            _until(lambda: not caller.has_active_sender(request), 120)
            assert not caller.collect_failed_send_request_ids()
            return
        caller.register_request(_request(request))
        for each in chunks:
            caller.reserve_outputs([request])
            outputs = [{"audio": each}]
            caller.enqueue_outputs(
                req_ids=[request], inter_stage_outputs=outputs, sampled_token_ids=None
            )
        caller.drain_outputs()
        caller.request_terminal({request})

    def _from_adapter(self, adapter, request):
        while request.request_id not in adapter.upstream_exhausted_requests:
            request.additional_information = None
            adapter.load_async(request)
            _until(lambda: request.request_id not in adapter._registered_load_entries)
            if "codes" in request.additional_information:
                yield request.additional_information["codes"]["audio"]

    def _from_plane(self, plane, request):
        plane.register_receivers([request])
        while True:
            id_ = request.request_id
            _until(lambda: id_ in plane._finished_load_reqs)  # noqa: B023
            payload = plane.pop_local_stage_payload(id_)
            output = plane.get_omni_connector_output()
            if "codes" in payload:
                yield payload["codes"]["audio"]
            if id_ in output.chunk_finished_req_ids:
                return

    def _caller(self, name):
        if name not in self._callers:
            model = SimpleNamespace(
                stage_id=self._id,
                async_chunk=True,
                worker_type="generation",
                stage_connector_config=self._connector_spec(),
                custom_process_next_stage_input_func=f"{__name__}.next_stage_input",
            )
            config = SimpleNamespace(
                model_config=model, scheduler_config=SimpleNamespace(max_num_seqs=8)
            )
            if name == "adapter":
                self._callers[name] = chunk_transfer_adapter.OmniChunkTransferAdapter(config)
            else:
                self._callers[name] = OmniRunnerDataPlane(config, model)
        return self._callers[name]

    def _connector_spec(self):
        by_edge = initialization.get_stage_connector_config(self._transfer, self._id)
        return next(iter(by_edge.values()))["spec"]

    def _kv_manager(self, **role):
        if "kv" not in self._callers:
            sends = role.get("need_send_cache")
            edge = (self._id, self._id + 1) if sends else (self._id - 1, self._id)
            spec = self._transfer.get_connector_for_edge(*map(str, edge))
            stage = next(each for each in self.deploy.stages if each.stage_id == self._id)
            config = stage.engine_extras.get("omni_kv_config", {}) | role
            config |= {"connector_config": {"type": spec.name, **spec.extra}, "stage_id": self._id}
            config |= {"omni_from_stage": str(edge[0]), "omni_to_stage": str(edge[1])}
            manager = kv_transfer_manager.OmniKVTransferManager
            self._callers["kv"] = manager.from_model_config(SimpleNamespace(omni_kv_config=config))
        return self._callers["kv"]
