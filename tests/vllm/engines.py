"""vLLM's real engine core, scheduler and block allocator, with arithmetic in place of a model.

Each slot of the KV cache holds a number that follows from its layer, its head and all the tokens up
to it. Computing a token checks every slot that it attends to, so any wrong byte fails the step.
"""

import json
import os
import pickle
import zlib
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker import kv_connector_model_runner_mixin as mixin
from vllm.v1.worker.utils import allocate_kv_cache

from dev.rig import wait_until

BLOCK, HEAD_SIZE, WINDOW = 32, 256, 96  # so a block of one head is 256 KiB, and a chunk of its own
LAYERS = [f"model.layers.{number}.attn" for number in range(4)]
STALE = -1.0  # in every slot that no request has written
FOR_DECODE = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}


def write_model(folder, heads=2, **config):
    folder.mkdir()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_attention_heads": 12,
        "num_key_value_heads": heads,
        "hidden_size": 768,
        "num_hidden_layers": len(LAYERS),
        "max_position_embeddings": 4096,
        "dtype": "float32",
        **config,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(bytes(range(256)) * 100)
    return folder


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(1, 30000, length).tolist()


def running_hashes(tokens):
    hashes, running = [], 0
    for token in tokens:
        running = zlib.crc32(token.to_bytes(4, "little"), running)
        hashes.append(running % 30000 + 1)
    return hashes


def answer_to(tokens, count):
    """What any engine must generate."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(running_hashes(tokens)[-1])
    return tokens[-count:]


class Worker:
    """It has the methods of vLLM's that an executor calls."""

    def __init__(self, engine, rank):
        self.engine, self.rank = engine, rank
        total = engine.config.model_config.get_total_num_kv_heads()
        first = rank * total // engine.ranks
        self.heads = torch.arange(first, first + max(1, total // engine.ranks))

    def get_kv_cache_spec(self):
        sizes = {"block_size": BLOCK, "num_kv_heads": len(self.heads), "head_size": HEAD_SIZE}
        sizes["dtype"] = torch.float32
        full, other = specs.FullAttentionSpec(**sizes), self.engine.every_other_layer
        return {name: other(**sizes) if other and n % 2 else full for n, name in enumerate(LAYERS)}

    def get_supported_kv_cache_layouts(self):
        return [self.engine.layout]

    def determine_available_memory(self):
        return self.engine.blocks * len(LAYERS) * len(self.heads) * BLOCK * 2 * HEAD_SIZE * 4

    def initialize_from_config(self, configs):
        self.kv, engine = configs[self.rank], self.engine
        layout, kernel_sizes = KVCacheLayout[engine.layout], [engine.kernel_block] * len(LAYERS)
        self.caches = allocate_kv_cache(self.kv, torch.device("cpu"), layout, kernel_sizes)
        for cache in self.caches.values():
            cache.fill_(STALE)
        role = KVConnectorRole.WORKER
        self.connector = KVConnectorFactory.create_connector(engine.config, role, self.kv)
        with patch("stagewire.vllm.connector.get_tensor_model_parallel_rank", lambda: self.rank):
            self.connector.register_kv_caches(self.caches)

    def get_kv_connector_handshake_metadata(self):
        return {(0, self.rank): self.connector.get_handshake_metadata()}

    def execute_model(self, step):
        step = pickle.loads(pickle.dumps(step))  # as between processes
        with (
            patch.object(mixin, "get_kv_transfer_group", lambda: self.connector),
            set_forward_context(None, self.engine.config),
            mixin.KVConnectorModelRunnerMixin._get_kv_connector_output(step) as transfers,
        ):
            ids = list(step.num_scheduled_tokens)
            sampled = [self._compute(id_, step.num_scheduled_tokens[id_]) for id_ in ids]
        indexes = {id_: at for at, id_ in enumerate(ids)}
        return ModelRunnerOutput(ids, indexes, sampled, kv_connector_output=transfers)

    def shutdown(self):
        self.connector.shutdown()

    def _compute(self, request_id, count):
        scheduler = self.engine.core.scheduler
        request = scheduler.requests[request_id]
        end = request.num_computed_tokens  # which counts this step already
        hashes = torch.tensor(running_hashes(request.all_token_ids[:end]))
        tables = scheduler.kv_cache_manager.get_block_ids(request_id)
        for group, table in zip(self.kv.kv_cache_groups, tables, strict=True):
            window = getattr(group.kv_cache_spec, "sliding_window", None) or end
            positions = torch.arange(max(0, end - count - window + 1), end)
            slots = torch.tensor(table)[positions // BLOCK] * BLOCK + positions % BLOCK
            blocks, slots = slots // self.engine.kernel_block, slots % self.engine.kernel_block
            for name in group.layer_names:
                cache = self.caches[name]
                right = hashes[positions, None] * 64.0 + LAYERS.index(name) * 16 + self.heads
                cache[blocks[-count:], :, slots[-count:]] = right[-count:, :, None]
                assert (cache[blocks, :, slots] == right[:, :, None]).all(), f"wrong KV in {name}"
        if self.rank == 0:
            self.engine.computed[request_id] = self.engine.computed.get(request_id, 0) + count
        return [int(hashes[-1])] if end == request.num_tokens else []


class InProcess(Executor):
    engine = None

    def _init_executor(self):
        self.workers = self.engine.workers
        self._aggregator = KVOutputAggregator(len(self.workers))

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False, **_):
        return [getattr(worker, method, lambda *_: None)(*args) for worker in self.workers]

    def compile_or_warm_up_model(self):
        pass

    def execute_model(self, step, non_block=False):
        outputs, future = self.collective_rpc("execute_model", args=(step,)), Future()
        future.set_result(self._aggregator.aggregate(pickle.loads(pickle.dumps(outputs))))
        return future

    def check_health(self):
        pass


class Engine:
    def __init__(self, pod, model, role, ranks=1, blocks=64, backend="TRITON_ATTN", **options):
        self.pod, self.ranks, self.blocks = pod, ranks, blocks
        self.layout = options.pop("layout", "LBNHC")
        self.kernel_block = options.pop("kernel_block", BLOCK)
        self.every_other_layer = options.pop("every_other_layer", None)
        transfer = {
            "kv_connector": "StagewireKVConnector",
            "kv_connector_module_path": "stagewire.vllm",
            "kv_role": role,
        }
        options = {"dtype": "float32", "max_model_len": 1024, "block_size": BLOCK} | options
        self.config = EngineArgs(
            model=str(model),
            skip_tokenizer_init=True,
            tensor_parallel_size=ranks,
            kv_transfer_config=transfer,
            async_scheduling=False,
            **options,
        ).create_engine_config()
        kind = SimpleNamespace(get_name=lambda: backend, __name__=backend)
        module = SimpleNamespace(get_attn_backend=lambda: kind)
        self.config.compilation_config.static_forward_context |= dict.fromkeys(LAYERS, module)
        self.workers = [Worker(self, rank) for rank in range(ranks)]
        self.computed, self.tokens, self.replies, self.stats = {}, {}, {}, {}
        with (
            patch.dict(os.environ, STAGEWIRE_SOCKET=str(pod.socket)),
            patch.object(InProcess, "engine", self),
            patch("vllm.v1.engine.core.freeze_gc_heap"),
        ):
            self.core = EngineCore(self.config, InProcess, log_stats=True)

    def add(self, request_id, tokens, params=None, max_tokens=1, sampling=None, **fields):
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **sampling or {})
        unset = (
            "mm_features",
            "pooling_params",
            "lora_request",
            "cache_salt",
            "data_parallel_rank",
        )
        request = EngineCoreRequest(
            request_id=request_id,
            prompt_token_ids=tokens,
            sampling_params=sampling,
            arrival_time=0.0,
            **dict.fromkeys(unset) | fields,
        )
        self.core.add_request(*self.core.preprocess_add_request(request))

    def abort(self, request_id):
        self.core.abort_requests([request_id])

    def step(self):
        for outputs in self.core.step()[0].values():
            for output in outputs.outputs:
                self.tokens.setdefault(output.request_id, []).extend(output.new_token_ids)
                if output.finished:
                    self.replies[output.request_id] = output.kv_transfer_params
            if outputs.scheduler_stats:
                for name, values in (outputs.scheduler_stats.kv_connector_stats or {}).items():
                    self.stats.setdefault(name, []).extend(values)

    def run(self, until=None):
        """By default until it holds no request, and no block."""
        until = until or (lambda: not self.core.scheduler.has_requests())
        wait_until(lambda: until() or self.step() or until(), "the engine", 20, pause=0.0005)

    def prefill(self, request_id, tokens, **options):
        self.add(request_id, tokens, FOR_DECODE, **options)
        self.run()
        return self.replies[request_id]

    def decode(self, request_id, tokens, params, max_tokens=3, **options):
        """Checks the answer, and returns how many of the prompt's tokens it computed."""
        self.add(request_id, tokens, params, max_tokens, **options)
        self.run()
        assert self.tokens[request_id] == answer_to(tokens, max_tokens)
        return self.computed[request_id] - (max_tokens - 1)

    def status(self, request_id):
        return self.core.scheduler.requests[request_id].status.name

    @property
    def recomputed(self):
        return self.stats.get("recomputed", [])

    @property
    def used_blocks(self):
        pool = self.core.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def close(self):
        self.core.scheduler.shutdown()
        for worker in self.workers:
            worker.shutdown()
