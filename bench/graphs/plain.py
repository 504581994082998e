"""The codec alone, on values that every release can send."""

import time

import numpy as np

from stagewire import codec

VALUES = {
    "4 KiB of text": {"text": "x" * 4096, "max_tokens": 64, "temperature": 0.7, "stop": ["\n"]},
    "1,024 token ids": {"tokens": [*range(1024)]},
    "a cache of 60 arrays": {"kv": [(np.ones(256, "f4"), np.ones(256, "f4"))] * 30, "pos": 17},
    "bytes and numeric keys": {n: (bytes(100), bytes(300)) for n in range(10)},
}


class Codec:
    def seconds(self, case: str, count: int) -> list[float]:
        """To encode and decode that value."""
        value, seconds = VALUES[case], []
        for _ in range(count):
            began = time.perf_counter()
            codec.decode(memoryview(codec.encode(value).snapshot()), True)
            seconds.append(time.perf_counter() - began)
        return seconds
