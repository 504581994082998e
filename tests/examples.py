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
