"""Generates from a KV cache, one token at a time."""

import torch
from model import MAX_NEW_TOKENS, load_model
from transformers import DynamicCache

import stagewire

model = load_model()

with stagewire.connect() as wire:
    while True:
        request, work = wire.take("prefill", timeout=None)
        cache, tokens = DynamicCache(work["kv"]), [work["token"]]
        while len(tokens) < MAX_NEW_TOKENS and tokens[-1] != model.config.eos_token_id:
            output = model(torch.tensor([tokens[-1:]]), cache=cache)
            tokens.append(int(output.logits[0, -1].argmax()))
        wire.put("front", request, tokens)
