"""Reads a whole prompt at once, and passes on its KV cache and the first new token."""

import torch
from model import load_model

import stagewire

model = load_model()

with stagewire.connect() as wire:
    while True:
        request, prompt = wire.take("front", timeout=None)
        output = model(torch.tensor([prompt]), logits_to_keep=1)
        kv = [(layer.keys, layer.values) for layer in output.cache.layers]
        token = int(output.logits[0, -1].argmax())
        wire.offer("decode", request, {"kv": kv, "token": token}, timeout=None)
        print(f"{request}: {len(prompt)} tokens, {sum(k.nbytes + v.nbytes for k, v in kv):,} bytes")
