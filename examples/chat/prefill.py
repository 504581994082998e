"""Reads a whole prompt at once, and passes on its KV cache and the first new token."""

import torch
from model import load_model

import stagewire

model = load_model()


def prefill(request):
    output = model(torch.tensor([request.payload]), logits_to_keep=1)
    kv = [(layer.keys, layer.values) for layer in output.cache.layers]
    return {"kv": kv, "token": int(output.logits[0, -1].argmax())}


stagewire.Stage(prefill).run()
