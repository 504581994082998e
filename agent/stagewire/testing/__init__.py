"""Unit-test a handler, or a small graph of them, in one process and with no network.

    assert testing.call(decode, prompt) == [3, 1, 4]

    with testing.Pipeline("front prefill decode front") as pipeline:
        pipeline.serve("prefill", prefill)
        pipeline.serve("decode", decode, batch_size=16)
        assert pipeline.submit(prompt).result().value == [3, 1, 4]

Each stage has an agent's real ledger and pool, so values are encoded as they are on a cluster.
"""

from stagewire.testing.pipeline import Pipeline, call

__all__ = ["Pipeline", "call"]
