"""Generates from a KV cache, one token at a time."""

import torch
from model import MAX_NEW_TOKENS, load_model
from transformers import DynamicCache

import stagewire

model = load_model()


def decode(request):
    cache, token = DynamicCache(request.payload["kv"]), request.payload["token"]
    for _ in range(MAX_NEW_TOKENS):
        if token == model.config.eos_token_id:
            return
        yield token
        token = int(model(torch.tensor([[token]]), cache=cache).logits[0, -1].argmax())


stagewire.Stage(decode).run()
