"""The connector under vLLM's real scheduler, between real agents, in the rarer orders of calls."""

import copy
import functools
import gc
import random
import re
import signal
import time
from types import SimpleNamespace

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.v1 import kv_cache_interface as specs

from dev.rig import Rig, wait_until
from stagewire.vllm.params import Params
from stagewire.vllm.weights import Adapters, model_digest
from tests.process.helpers import KiB, outbound, wait_empty
from tests.vllm.engines import (
    BLOCK,
    FOR_DECODE,
    STALE,
    WINDOW,
    Engine,
    answer_to,
    prompt,
    write_model,
)

BLOCK_BYTES = 512 * KiB
SLIDING = functools.partial(specs.SlidingWindowSpec, sliding_window=WINDOW)
WAITING = "WAITING_FOR_REMOTE_KVS"


class Site:
    def __init__(self, folder):
        self.folder, self.rig, self.engines = folder, None, []

    def start(self, heads=2, prefill=None, decode=None, both=None, **edge):
        self.model = write_model(self.folder / "model", heads)
        self.rig = Rig([{"from": "a", "to": "b", "payloadSize": "32Mi", **edge}])
        receiver = self.add("b", **(both or {}) | (decode or {}))
        sender = self.add("a", **(both or {}) | (prefill or {}))
        self.wait_for_ranks(sender)
        return sender, receiver

    def add(self, stage, **options):
        pod = self.rig.add(stage)
        self.rig.wait_connected()
        options = {
            "model": self.model,
            "role": "kv_producer" if stage == "a" else "kv_consumer",
        } | options
        self.engines.append(Engine(pod, **options))
        return self.engines[-1]

    def wait_for_ranks(self, sender):
        ranks = {each.ranks for each in self.engines if each.pod.pod.plan.stage == "b"}
        reporter = sender.core.scheduler.connector._engine.reporter
        wait_until(lambda: set(reporter.receiver_ranks("b")) == ranks)

    def check_nothing_is_held(self):
        """Declines of keys that were read already may still wait."""
        assert [engine.used_blocks for engine in self.engines] == [0] * len(self.engines)
        senders = [pod for pod in self.rig.pods if pod.pod.plan.stage == "a"]
        wait_until(
            lambda: not any(outbound(pod).used for pod in senders), "prefill's pool to empty"
        )

    def events(self, reason):
        return [event.message for event in self.rig.events if event.reason == reason]


@pytest.fixture
def site(tmp_path):
    gc.collect()  # earlier tests' engines are cycles, each of which keeps its pod's pool mapped
    yield (site := Site(tmp_path))
    for engine in site.engines:
        engine.close()
    if site.rig:
        logs = [pod.log for pod in site.rig.started]
        site.rig.close()
        assert not any("Traceback" in log for log in logs), logs


def test_decode_computes_only_the_last_token_of_any_prompt(site):
    prefill, decode = site.start(prefill={"max_num_batched_tokens": 50, "max_num_seqs": 4})
    for length in (1, 2, BLOCK - 1, BLOCK, BLOCK + 1, 5 * BLOCK, 1000):
        tokens = prompt(length, seed=length)
        assert decode.decode(f"d{length}", tokens, prefill.prefill(f"p{length}", tokens)) == 1
    assert (len(prefill.stats["sent"]), len(decode.stats["received"])) == (7, 6)
    assert decode.recomputed == []
    wait_empty(prefill.pod, decode.pod)
    site.check_nothing_is_held()


def test_the_harness_notices_a_cache_of_zeros(site):
    prefill, decode = site.start()
    reply = prefill.prefill("p", tokens := prompt(BLOCK))
    key = Params.read(reply).key(0, 0)
    prefill.pod.wire.put("b", key, [torch.zeros_like(t) for t in decode.pod.wire.get("a", key)])
    with pytest.raises(AssertionError, match="wrong KV"):
        decode.decode("d", tokens, reply)


@pytest.mark.parametrize(
    ("layout", "kernel_block"),
    [*((name, BLOCK) for name in ("LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")), ("LBNHC", 8)],
)
def test_every_layout_crosses_with_nothing_of_an_earlier_request(site, layout, kernel_block):
    options = {"layout": layout, "kernel_block": kernel_block, "max_model_len": 128}
    prefill, decode = site.start(both=options, prefill={"blocks": 6})
    prefill.decode("earlier", prompt(120, seed=1), None)
    reply = prefill.prefill("seen", prompt(BLOCK + 11, seed=2))
    params = Params.read(reply)
    (whole,), (partial,) = (decode.pod.wire.get("a", key) for key in params.keys([0, 1]))
    slots = partial.transpose(2, 3).flatten(3, 4)
    assert (whole > 0).all()
    assert (slots[:, :, :, :11] > 0).all()
    assert not slots[:, :, :, 11:].any()
    assert any((cache == STALE).any() for cache in prefill.workers[0].caches.values())

    tokens = prompt(2 * BLOCK + 5)
    assert decode.decode("d", tokens, prefill.prefill("p", tokens)) == 1


def test_clearing_a_block_spares_what_prefill_generated_and_cached(site):
    prefill, decode = site.start()
    tokens = prompt(BLOCK - 2)
    assert decode.decode("d", tokens, prefill.prefill("p", tokens, max_tokens=5)) == 1
    longer = [*tokens, *answer_to(tokens, 5)]
    assert prefill.decode("again", longer, None) == len(longer) - BLOCK


def test_blocks_in_decodes_prefix_cache_do_not_move(site):
    prefill, decode = site.start()
    shared = prompt(7 * BLOCK + 3)
    decode.decode("earlier", shared, None)
    tokens = shared + prompt(2 * BLOCK, seed=1)
    assert decode.decode("d", tokens, prefill.prefill("p", tokens)) == 1
    wait_empty(prefill.pod, decode.pod)
    assert outbound(prefill.pod).delivered_bytes // BLOCK_BYTES == 3
    assert [size for size, _ in decode.stats["received"]] == [3 * BLOCK_BYTES]

    assert (
        decode.decode("all", tokens[: 9 * BLOCK + 1], prefill.prefill("q", tokens[: 9 * BLOCK + 1]))
        == 1
    )
    wait_empty(prefill.pod, decode.pod)
    assert outbound(prefill.pod).delivered == 3


def test_a_chunk_that_decode_has_in_part_leaves_that_part_alone(site):
    prefill, decode = site.start(both={"max_model_len": 2048, "blocks": 80})
    tokens = prompt(63 * BLOCK)
    decode.decode("earlier", tokens[: 3 * BLOCK + 1], None)
    reply = prefill.prefill("p", tokens)
    assert Params.read(reply).chunks[1] == (0, 2, 4)
    assert decode.decode("d", tokens, reply) == 1


@pytest.mark.parametrize(
    ("heads", "senders", "receivers"),
    [(4, 2, 2), (4, 1, 4), (4, 4, 2), (6, 2, 3), (2, 4, 1), (2, 1, 4), (1, 2, 2), (2, 4, 4)],
)
def test_tensor_parallel_sizes_may_differ(site, heads, senders, receivers):
    small = {"max_model_len": 256, "blocks": 12}
    prefill, decode = site.start(heads, {"ranks": senders}, {"ranks": receivers}, small)
    tokens = prompt(3 * BLOCK + 7)
    assert decode.decode("d", tokens, prefill.prefill("p", tokens)) == 1
    wait_empty(prefill.pod, decode.pod)
    assert outbound(prefill.pod).delivered_bytes // (4 * BLOCK_BYTES // 2) == max(heads, receivers)


def test_any_decode_reads_from_any_prefill_whatever_its_ranks(site):
    first, narrow = site.start()
    wide, second = site.add("b", ranks=4), site.add("a", ranks=2)
    for number, (prefill, decode) in enumerate(
        (p, d) for p in (first, second) for d in (narrow, wide)
    ):
        site.wait_for_ranks(prefill)
        tokens = prompt(70, seed=number)
        assert decode.decode(f"d{number}", tokens, prefill.prefill(f"p{number}", tokens)) == 1
    site.check_nothing_is_held()


def test_a_sliding_window_moves_only_its_blocks_and_all_that_the_last_token_needs(site):
    chunked = {"max_num_batched_tokens": 64, "max_num_seqs": 4}
    prefill, decode = site.start(both={"every_other_layer": SLIDING}, prefill=chunked)
    edge = WINDOW + 4 * BLOCK - 1  # where vLLM would free a block that the last token attends to
    for length in (5, WINDOW, edge - 1, edge, edge + 1, 900):
        tokens = prompt(length, seed=length)
        assert decode.decode(f"d{length}", tokens, prefill.prefill(f"p{length}", tokens)) == 1
    assert decode.stats["received"][-1][0] == (29 + 4) * BLOCK_BYTES // 2
    longer = tokens + prompt(40)
    assert decode.decode("longer", longer, prefill.prefill("longer", longer)) == 1
    site.check_nothing_is_held()

    tokens = prompt(200)
    assert decode.decode("late", tokens, prefill.prefill("late", tokens, max_tokens=70)) == 200
    assert decode.recomputed == ["failed"]
    site.check_nothing_is_held()


def test_several_samples_share_one_transfer(site):
    prefill, decode = site.start()
    tokens = prompt(4 * BLOCK + 5)
    for sample in range(3):
        prefill.add(f"{sample}_p", tokens, FOR_DECODE)
    prefill.run()
    assert prefill.replies["0_p"]["stagewire"] == prefill.replies["2_p"]["stagewire"]
    for sample in range(3):
        decode.add(f"{sample}_d", tokens, prefill.replies["2_p"])
    decode.run()
    assert sorted(decode.computed.values()) == [1, 5, 5]
    assert (len(prefill.stats["sent"]), decode.recomputed) == (1, [])
    site.check_nothing_is_held()


def test_samples_that_can_share_nothing_are_counted(site):
    prefill, decode = site.start(decode={"enable_prefix_caching": False})
    reply = prefill.prefill("0_p", tokens := prompt(200))
    for sample in range(3):
        decode.add(f"{sample}_d", tokens, reply)
    decode.run()
    assert sorted(decode.computed.values()) == [1, 200, 200]
    assert decode.recomputed == ["already_read"] * 2


def test_a_retry_is_recomputed_at_once_on_any_replica(site):
    prefill, decode = site.start(decode={"enable_prefix_caching": False})
    other = site.add("b")
    reply = prefill.prefill("p", tokens := prompt(100))
    assert [
        engine.decode(name, tokens, reply)
        for name, engine in zip("xyz", (decode, decode, other), strict=True)
    ] == [1, 100, 100]
    assert (decode.recomputed, other.recomputed) == (["already_read"], ["already_read"])
    site.check_nothing_is_held()


def test_two_replicas_that_race_for_one_cache_both_answer(site):
    prefill, decode = site.start()
    other = site.add("b")
    prefill.add("p", tokens := prompt(500), FOR_DECODE)
    prefill.step()
    for engine in (decode, other):
        engine.add("d", tokens, prefill.replies["p"])
        engine.step()
    for engine in (prefill, decode, other):
        engine.run()
    assert decode.tokens["d"] == other.tokens["d"] == answer_to(tokens, 1)
    site.check_nothing_is_held()


def test_a_reply_may_reach_decode_before_the_put_and_no_step_waits(site):
    prefill, decode = site.start()
    prefill.add("p", tokens := prompt(100), FOR_DECODE)
    prefill.step()
    decode.add("d", tokens, prefill.replies["p"])
    decode.step()
    decode.add("other", prompt(10), None, max_tokens=20)
    decode.run(lambda: "other" in decode.replies)
    assert decode.status("d") == WAITING
    prefill.run()
    decode.run()
    assert decode.computed["d"] == 1


def test_no_step_waits_for_an_agent_that_does_not_answer(site):
    prefill, decode = site.start()
    reply = prefill.prefill("first", tokens := prompt(100))
    for engine in (prefill, decode):
        engine.pod.process.send_signal(signal.SIGSTOP)
    prefill.add("p", prompt(50, seed=1), FOR_DECODE)
    decode.add("d", tokens, reply)
    decode.add(
        "rejected",
        [0],
        reply | {"stagewire": reply["stagewire"] | {"nonce": ""}},
        abort_immediately=True,
    )
    for engine in (prefill, decode):
        engine.add("other", prompt(10), None, max_tokens=20)
        engine.run(lambda engine=engine: "other" in engine.replies)
    for engine in (prefill, decode):
        engine.pod.process.send_signal(signal.SIGCONT)
    decode.run()
    assert decode.computed["d"] == 1


@pytest.mark.parametrize(
    "moment", ["rejected", "queued", "before the put", "receiving", "received", "running"]
)
def test_an_abort_at_any_moment_frees_everything(site, moment):
    prefill, decode = site.start()
    prefill.add("p", tokens := prompt(700), FOR_DECODE)
    prefill.step() if moment == "before the put" else prefill.run()
    if moment == "rejected":
        decode.add("d", [0], prefill.replies["p"], abort_immediately=True)
    else:
        decode.add("d", tokens, prefill.replies["p"], max_tokens=9)
    if moment not in ("rejected", "queued"):
        decode.step()
    if moment == "received":
        decode.run(lambda: decode.core.scheduler.finished_recving_kv_req_ids)
    elif moment == "running":
        decode.run(lambda: decode.tokens)
    decode.abort("d")
    decode.abort("d")
    decode.run()
    prefill.run()
    site.check_nothing_is_held()
    assert decode.recomputed == []
    assert decode.decode("next", tokens, prefill.prefill("next", tokens)) == 1


def test_a_prefill_that_is_aborted_sends_nothing(site):
    prefill, _ = site.start(prefill={"max_num_batched_tokens": 50, "max_num_seqs": 4})
    prefill.add("p", prompt(200), FOR_DECODE)
    prefill.step()
    prefill.abort("p")
    prefill.run()
    assert "sent" not in prefill.stats
    site.check_nothing_is_held()


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_with_preemptions_and_aborts_gets_right_answers(site, seed):
    tight = {"blocks": 14, "max_model_len": 320, "max_num_batched_tokens": 90, "max_num_seqs": 8}
    prefill, decode = site.start(both=tight, decode={"ranks": 1 + seed % 2})
    chance, common = random.Random(seed), prompt(150)
    prompts = {
        f"r{n}": common[: chance.randrange(150)] + prompt(chance.randrange(1, 40), n)
        for n in range(24)
    }
    for name, tokens in prompts.items():
        prefill.add(name, tokens, FOR_DECODE)
    passed, aborted = set(), set()

    def advance():
        prefill.step()
        for name in prefill.replies.keys() - passed:
            passed.add(name)
            decode.add(name, prompts[name], prefill.replies[name], max_tokens=70)
        if len(aborted) < 5 and chance.random() < 0.1 and decode.core.scheduler.requests:
            aborted.add(name := chance.choice(sorted(decode.core.scheduler.requests)))
            decode.abort(name)
        return decode.replies.keys() | aborted == prompts.keys()

    wait_until(lambda: advance() or decode.step(), "the answers", 90, pause=0)
    prefill.run()
    decode.run()
    for name in prompts.keys() - aborted:
        assert decode.tokens[name] == answer_to(prompts[name], 70)
    assert max(decode.computed.values()) > 70  # one was preempted
    assert decode.recomputed == []
    site.check_nothing_is_held()


def test_prefills_that_nobody_decodes_give_way(site):
    prefill, decode = site.start(payloadSize="2Mi")
    orphans = [prefill.prefill(f"orphan{n}", prompt(5 * BLOCK, n + 1)) for n in range(6)]
    tokens = prompt(12 * BLOCK)
    assert decode.decode("d", tokens, prefill.prefill("p", tokens)) == 1
    assert decode.decode("late", prompt(5 * BLOCK, 1), orphans[0]) == 5 * BLOCK
    assert decode.recomputed == ["evicted"]
    (event,) = wait_until(lambda: site.events("KVCacheEvicted"))
    assert "its sender evicted it" in event
    assert event.endswith("raise the edge's inFlight, or add replicas of decode")


def test_a_burst_loses_no_more_caches_than_it_must(site):
    prefill, decode = site.start(payloadSize="2Mi", both={"blocks": 80})  # room for nearly four
    prompts = {str(number): prompt(4 * BLOCK - 3, number) for number in range(8)}
    for name, tokens in prompts.items():
        prefill.add(name, tokens, FOR_DECODE)
    prefill.run()
    computed = [decode.decode(name, prompts[name], prefill.replies[name]) for name in prompts]
    assert computed.count(1) >= 3


def test_a_cache_that_has_expired_is_no_fault_of_the_edge(site):
    prefill, decode = site.start(ttl="1s")
    reply = prefill.prefill("p", tokens := prompt(40))
    wait_until(lambda: outbound(prefill.pod).evicted == 2)
    assert decode.decode("d", tokens, reply) == 40
    assert (decode.recomputed, outbound(prefill.pod).expired) == (["expired"], 0)


def test_a_cache_over_the_budget_is_not_sent(site):
    prefill, decode = site.start(payloadSize="1Mi")
    kept = prefill.prefill("kept", prompt(BLOCK, seed=1))
    tokens = prompt(9 * BLOCK)
    assert decode.decode("d", tokens, prefill.prefill("p", tokens)) == len(tokens)
    assert decode.recomputed == ["too_large"]
    assert (
        "it takes 4608Ki, and the edge's budget is 4Mi"
        in wait_until(lambda: site.events("KVCacheTooLarge"))[0]
    )
    assert decode.decode("kept", prompt(BLOCK, seed=1), kept) == 1


@pytest.mark.parametrize("fate", ["its engine ends", "its agent dies", "its pod is gone"])
@pytest.mark.parametrize("decode_waits", [False, True])
def test_decode_does_not_wait_for_a_prefill_that_is_dead(site, fate, decode_waits):
    prefill, decode = site.start()
    prefill.add("p", tokens := prompt(100), FOR_DECODE)
    prefill.step()
    decode.add("d", tokens, prefill.replies["p"])
    if decode_waits:
        decode.step()
        wait_until(lambda: outbound(prefill.pod).subscriptions)
    if fate == "its engine ends":
        prefill.close()
    else:
        prefill.pod.kill() if fate == "its agent dies" else site.rig.remove(prefill.pod)
    decode.run()
    assert (decode.tokens["d"], decode.recomputed) == (answer_to(tokens, 1), ["sender_gone"])


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"dtype": "float16"}, "dtype (torch.float32 there, torch.float16 here)"),
        ({"layout": "LBHNC"}, "KV cache layout (LBNHC there, LBHNC here)"),
        ({"backend": "FLASH_ATTN"}, "attention back end (TRITON_ATTN there, FLASH_ATTN here)"),
        ({"kernel_block": 16}, "KV cache shape"),
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, "model config"),
        ("weights", "weights"),
    ],
)
def test_another_model_or_layout_is_found_before_any_block_is_written(site, difference, named):
    prefill, _ = site.start()
    copied = write_model(site.folder / "elsewhere")
    if difference == "weights":
        (copied / "model.safetensors").write_bytes(bytes(25600))
    decode = site.add("b", model=copied, **{} if difference == "weights" else difference)
    tokens = prompt(100)
    assert decode.decode("d", tokens, prefill.prefill("p", tokens)) == 100
    assert (decode.recomputed, outbound(prefill.pod).delivered) == (["mismatch"], 0)
    (event,) = wait_until(lambda: site.events("KVCacheMismatch"))
    assert f"prefill differs in its {named}" in event
    site.check_nothing_is_held()


@pytest.mark.parametrize("name", ["consolidated.safetensors", "pytorch_model.bin", "model.gguf"])
def test_weights_at_one_path_are_told_apart_in_any_format(tmp_path, name):
    def digest(content, path=tmp_path):
        (tmp_path / name).write_bytes(content * 30_000)
        model = SimpleNamespace(model=str(path), model_weights="", revision=None)
        return model_digest(model, SimpleNamespace(load_format="auto", download_dir=None))

    assert digest(b"a") == digest(b"a", tmp_path / name) != digest(b"b")


@pytest.mark.parametrize("name", ["s3://bucket/model", "org/model:Q4_K_M"])
def test_weights_that_are_not_on_disk_go_by_their_name(name):
    model = SimpleNamespace(model="/tmp/config", model_weights=name, revision=None)
    assert name in model_digest(model, SimpleNamespace(load_format="auto", download_dir=None))


def test_adapters_of_one_name_are_told_apart(site):
    prefill, decode = site.start()

    def adapter(folder, content):
        (path := site.folder / folder).mkdir()
        (path / "adapter_model.safetensors").write_bytes(content * 1000)
        return LoRARequest("sql", 1, str(path))

    reply = prefill.prefill("p", tokens := prompt(100), lora_request=adapter("one", b"a"))
    assert decode.decode("other", tokens, reply, lora_request=adapter("two", b"b")) == 100
    decode.core.reset_prefix_cache()
    assert decode.decode("same", tokens, reply, lora_request=adapter("three", b"a")) == 1


def test_an_adapter_that_changes_under_an_engine_matches_no_other(tmp_path):
    file, lora = tmp_path / "adapter_model.safetensors", LoRARequest("sql", 1, str(tmp_path))
    file.write_bytes(b"first")
    asked, unasked = Adapters(), Adapters()
    before = asked.digest(lora)
    assert Adapters().digest(lora) == before
    now = time.time()
    wait_until(lambda: file.write_bytes(b"second") and file.stat().st_ctime > now)
    assert len({before, *(each.digest(lora) for each in (asked, unasked, Adapters()))}) == 4


def test_only_the_weights_that_vllm_loads_are_compared(tmp_path):
    def digest():
        model = SimpleNamespace(model=str(tmp_path), model_weights="", revision=None)
        return model_digest(model, SimpleNamespace(load_format="auto", download_dir=None))

    for loaded, other in (
        ("pytorch_model.bin", "a.bin"),
        ("consolidated.safetensors", "model.safetensors"),
    ):
        (tmp_path / loaded).write_text(loaded)
        alone = digest()
        (tmp_path / other).write_text(other)
        assert digest() == alone


def test_one_model_may_be_mounted_at_two_paths_and_serve_both_roles(site):
    prefill, _ = site.start(prefill={"role": "kv_both"})
    decode = site.add("b", model=write_model(site.folder / "elsewhere"), role="kv_both")
    assert decode.decode("d", prompt(100), prefill.prefill("p", prompt(100))) == 1


def test_a_cache_goes_only_to_its_own_prompt(site, monkeypatch):
    monkeypatch.setattr("stagewire.vllm.worker.ARRIVAL_SECONDS", 0.2)
    prefill, decode = site.start()
    tokens, other = prompt(100), prompt(100, seed=1)
    reply = prefill.prefill("p", tokens)
    assert decode.decode("second of a batch", other, reply) == 100
    assert decode.decode("salted", tokens, reply, cache_salt="mine") == 100
    forged, third = copy.deepcopy(reply), prompt(100, seed=2)
    forged["stagewire"]["prompt"] = prefill.prefill("q", third)["stagewire"]["prompt"]
    assert decode.decode("forged", third, forged) == 100
    assert decode.recomputed == ["other_prompt", "other_prompt", "timeout"]
    assert decode.decode("its own", tokens, reply) == 1


def test_params_of_any_shape_never_stop_an_engine(site):
    prefill, decode = site.start(decode={"enable_prefix_caching": False})
    reply = prefill.prefill("p", tokens := prompt(40))
    own = reply["stagewire"]
    changes = [
        *({name: value} for name in own for value in (None, -1, [[]], {"a": 1})),
        *({"chunks": chunks} for chunks in ([], [[5, 0, 1]], [[0, 0, 9]], [[0, 0, 0], [0, 0, 2]])),
        {"identity": {"\ud800": "\n"}},
        {"too_large": "\ud800"},
    ]
    given = [reply | {"stagewire": own | change} for change in changes]
    given += [{"do_remote_prefill": True}, {"do_remote_prefill": 1, "stagewire": "x"}]
    for number, params in enumerate(given):
        assert decode.decode(str(number), tokens, params) == 40
    assert len(decode.recomputed) == len(given)
    assert [decode.decode(str(params), tokens, params) for params in ([1], "x", {})] == [40] * 3


def test_a_request_for_the_prompts_logprobs_computes_them(site):
    prefill, decode = site.start()
    reply = prefill.prefill("p", tokens := prompt(100))
    assert decode.decode("d", tokens, reply, sampling={"prompt_logprobs": 0}) == 100
    site.check_nothing_is_held()


def test_the_engines_queue_is_the_stages_load(site):
    _, decode = site.start(decode={"max_num_seqs": 2})
    for number in range(5):
        decode.add(str(number), prompt(5, number), None, max_tokens=3)
    decode.step()

    def load():
        figures = decode.pod.wire.figures()
        return figures.queued, figures.executing

    wait_until(lambda: load() == (3, 2))
    decode.pod.restart()
    wait_until(lambda: load() == (3, 2))
    decode.run()
    wait_until(lambda: load() == (0, 0))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size above 1"),
        ({"backend": "ROCM_ATTN"}, "the attention back end ROCM_ATTN; set --attention-backend"),
        ({"role": "kv_consumer"}, r"kv_consumer in stage a, which has edges from \[\]"),
        (
            {
                "every_other_layer": functools.partial(
                    specs.ChunkedLocalAttentionSpec, attention_chunk_size=64
                ),
                "disable_hybrid_kv_cache_manager": False,
            },
            "layers with a ChunkedLocalAttentionSpec",
        ),
        (
            {
                "every_other_layer": functools.partial(
                    SLIDING, kv_quant_mode=specs.KVQuantMode.NVFP4
                )
            },
            "--kv-cache-dtype",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start_by_name(site, options, named):
    with pytest.raises(ValueError, match=f"StagewireKVConnector cannot serve {named}"):
        site.start(prefill=options)
    assert re.search(named, wait_until(lambda: site.events("KVCacheUnsupported"))[0])
