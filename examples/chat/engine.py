"""Continuous batching: each decode step serves every sequence that is running just then."""

import asyncio

import torch
from torch.nn.functional import pad
from transformers import DynamicCache


class Sequence:
    def __init__(self, prompt):
        self.unread, self.kv, self.length = prompt, None, 0
        self.tokens = asyncio.Queue()


class Engine:
    def __init__(self, model):
        self.model, self.sequences, self.has_work = model, [], asyncio.Event()
        self.largest_step = 0

    async def generate(self, prompt):
        """Yields tokens for as long as they are read."""
        self.sequences.append(sequence := Sequence(prompt))
        self.has_work.set()
        try:
            while not isinstance(token := await sequence.tokens.get(), Exception):
                yield token
            raise token
        finally:
            self.sequences.remove(sequence)

    async def run(self):
        while await self.has_work.wait():
            new = [each for each in self.sequences if each.kv is None and each.tokens.empty()]
            batch = new[:1] or [each for each in self.sequences if each.kv is not None]
            if not batch:
                self.has_work.clear()
                continue
            try:  # on a thread, so that the loop goes on accepting requests and sending tokens
                results = await asyncio.to_thread(self.prefill if new else self.decode, batch)
            except Exception as error:  # noqa: BLE001  (it fails these requests, and no others)
                results = [error] * len(batch)
            for sequence, result in zip(batch, results, strict=True):
                sequence.tokens.put_nowait(result)

    def prefill(self, batch):
        output = self.model(torch.tensor([batch[0].unread]), logits_to_keep=1)
        return advance(batch, output)

    def decode(self, batch):
        """Shorter caches are padded on the left, and masked."""
        if len(batch) > self.largest_step:
            self.largest_step = len(batch)
            print(f"decoding {len(batch)} at once")
        lengths = torch.tensor([each.length for each in batch])
        longest = int(lengths.max())

        def stacked(layer, part):
            caches = (each.kv[layer][part] for each in batch)
            return torch.cat([pad(each, (0, 0, longest - each.shape[2], 0)) for each in caches])

        output = self.model(
            torch.tensor([each.unread for each in batch]),
            cache=DynamicCache([(stacked(n, 0), stacked(n, 1)) for n in range(len(batch[0].kv))]),
            attention_mask=torch.arange(longest + 1) >= (longest - lengths)[:, None],
            position_ids=lengths[:, None],
        )
        return advance(batch, output)


def advance(batch, output):
    """Give each sequence its part of the cache, and return their next tokens."""
    tokens = output.logits[:, -1].argmax(-1).tolist()
    for row, (each, token) in enumerate(zip(batch, tokens, strict=True)):
        each.length += len(each.unread)
        own = slice(row, row + 1), slice(None), slice(-each.length, None)
        each.kv = [(layer.keys[own], layer.values[own]) for layer in output.cache.layers]
        each.unread = [token]
    return tokens
