"""Real kernels with two ranks of prefill, one of decode, a sliding window and a Mooncake edge."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma3TextConfig

from dev.rig import wait_until
from tests.specs import edge, vllm
from tests.vllm.servers import running

WINDOW = 40
FLAGS = [
    *("--dtype=float32", "--enforce-eager", "--max-model-len=512", "--block-size=32"),
    *("--kv-cache-memory-bytes=64M", "--skip-tokenizer-init"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its weights are random, and large enough that every slot of the cache matters."""
    torch.manual_seed(0)
    config = Gemma3TextConfig(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=4,
        initializer_range=0.1,
        head_dim=64,
        query_pre_attn_scalar=64,
        tie_word_embeddings=True,
        sliding_window=WINDOW,
        layer_types=["full_attention", "sliding_attention"] * 2,
    )
    made, folder = AutoModelForCausalLM.from_config(config).eval(), tmp_path_factory.mktemp("model")
    made.save_pretrained(folder)
    return made, folder


def test_logprobs_equal_those_of_transformers(model, tmp_path):
    reference, folder = model
    two_ranks = {"template": {"spec": {"containers": [{"name": "vllm", "args": ["-tp", "2"]}]}}}
    edges = [edge("prefill", "decode", engine="Mooncake", payloadSize="16Mi")]
    document = vllm(two_ranks, edges=edges, args=FLAGS, networkPolicy=False)
    document["spec"]["vllm"]["model"] = str(folder)
    lengths = [9, WINDOW + 2 * 32 - 1, 300]  # the second ends its window at the edge of a block
    with running(document, tmp_path) as run:
        router, decode = run.server("router"), run.server("decode")
        for length in lengths:
            prompt = torch.randint(512, [length]).tolist()
            tokens, logprobs = router.complete(prompt, return_tokens_as_token_ids=True)
            ids = [int(token.partition(":")[2]) for token in tokens]
            with torch.no_grad():
                logits = reference(torch.tensor([prompt + ids[:-1]])).logits[0, -len(ids) :]
            best = logits.log_softmax(-1).max(-1)
            assert (ids, logprobs) == (
                best.indices.tolist(),
                pytest.approx(best.values.tolist(), abs=1e-3),
            )
        wait_until(lambda: sum(decode.prompt_tokens()) == sum(lengths))
        assert decode.prompt_tokens() == [0, sum(lengths)]
        with run.wire("prefill") as wire:
            assert wire.figures().outbound["decode"].delivered_bytes > 1 << 20
