"""What the examples must say: the same models, in one process, through `generate`."""

import functools
import runpy

from dev import ROOT

PROMPT = "Explain in two sentences why the sky is blue."


@functools.cache
def reference_answer(prompt):
    example = runpy.run_path(str(ROOT / "examples/chat/model.py"))
    tokenizer, model = example["load_tokenizer"](), example["load_model"]()
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, do_sample=False, max_new_tokens=example["MAX_NEW_TOKENS"])
    tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    return tokenizer.decode(tokens, skip_special_tokens=True)


@functools.cache
def reference_transcript():
    example = runpy.run_path(str(ROOT / "examples/speech/model.py"))
    (window,) = example["read_windows"](str(ROOT / "examples/speech/sample.wav"))
    features = example["load_extractor"]()(window, sampling_rate=16_000, return_tensors="pt")
    tokens = example["load_model"]().generate(features.input_features, language="en")
    transcript = example["load_tokenizer"]().decode(tokens[0], skip_special_tokens=True)
    assert "quick brown fox" in transcript
    return transcript


QUERIES = ["Which planet is the biggest?", "Why does bread rise?", "What is the largest animal?"]


@functools.cache
def _retrieval_models():
    example = runpy.run_path(str(ROOT / "examples/retrieval/model.py"))
    return example["load_embedder"](), example["load_reranker"]()


@functools.cache
def reference_hits(query, shards):
    """From one index of those shards' passages."""
    embed, score = _retrieval_models()
    parts = (ROOT / "examples/retrieval/corpus.txt").read_text().split("\n\n")
    texts = [text for number in shards for text in parts[number].splitlines()]
    nearest = [texts[at] for at in (embed(texts) @ embed([query])[0]).argsort()[::-1][:5]]
    ranked = sorted(zip(score([query] * 5, nearest), nearest, strict=True), reverse=True)
    return [text for _, text in ranked]


def check_hits(query, answer):
    """It must lack just the shards that it says, and have the others from one revision."""
    indexes = answer["indexes"]
    assert answer["missing"] == [number for number, index in enumerate(indexes) if not index]
    assert len(set(filter(None, indexes))) == 1
    shards = tuple(number for number, index in enumerate(indexes) if index)
    assert answer["hits"] == reference_hits(query, shards)
