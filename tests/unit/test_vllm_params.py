"""How a KV cache is cut into chunks and shards, and which workers a router may still call."""

from hypothesis import given
from hypothesis import strategies as st

from stagewire.protocol.local import Server
from stagewire.router.workers import Workers
from stagewire.vllm.params import MAX_CHUNKS, Rank, count_shards, plan_chunks

_RANGES = st.builds(lambda a, n: range(a, a + n), st.integers(0, 99), st.integers(0, 70_000))


@given(
    st.lists(st.tuples(_RANGES, st.integers(0, 200)), min_size=1, max_size=12),
    st.integers(1, 1 << 26),
)
def test_chunks_cover_each_range_once_and_begin_at_the_cut(groups, block_bytes):
    ranges, cuts = zip(*groups, strict=True)
    chunks = plan_chunks(ranges, block_bytes, cuts)
    assert len(chunks) <= MAX_CHUNKS
    for group, (whole, cut) in enumerate(groups):
        own = [range(chunk.start, chunk.end) for chunk in chunks if chunk.group == group]
        assert [block for part in own for block in part] == list(whole)
        assert all(own)
        assert cut not in whole or cut in [part.start for part in own]


def test_each_rank_of_decode_gets_each_of_its_heads_from_a_rank_that_has_it():
    def held(total, rank):
        first = rank.number * total // rank.size
        return list(range(first, first + max(1, total // rank.size)))

    for total in (1, 2, 3, 4, 6, 8):
        sizes = [size for size in range(1, 17) if not (total % size and size % total)]
        for senders, receivers in ((a, b) for a in sizes for b in sizes):
            count, sent = count_shards(total, senders, [receivers]), {}
            for rank in (Rank(number, senders) for number in range(senders)):
                heads = held(total, rank)
                sent |= {s: heads[rank.heads(s, count, len(heads))] for s in rank.shards(count)}
            for rank in (Rank(number, receivers) for number in range(receivers)):
                heads = held(total, rank)
                got = [
                    (sent.pop(s), heads[rank.heads(s, count, len(heads))])
                    for s in rank.shards(count)
                ]
                assert all(theirs == ours for theirs, ours in got)
                assert [head for _, ours in got for head in ours] == heads
            assert not sent


def test_a_worker_is_in_use_until_the_router_has_forgotten_it_and_its_requests_have_ended():
    workers, decode = Workers(), Server("d", "decode", "fd00::1", 8000)
    workers.registered([Server("p", "prefill", "10.0.0.1", 8000), decode], now=0)

    def observe(pending, at):
        labels = '{worker="http://[fd00::1]:8000",rank="aggregate"}'
        workers.observe(
            f"# a comment\nvllm_router_pd_pending_decode_requests{labels} {pending}\n", at
        )
        return workers.in_use, workers.open_requests

    assert [observe(0, 5), observe(2, 7), observe(0, 8)] == [(("p", "d"), 0), (("d",), 2), ((), 0)]
