"""In a forked child, all that was inherited works or fails clearly, and the parent's goes on."""

import asyncio
import os
import signal
import traceback

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from tests.process.helpers import MiB, inbound, program
from tests.process.shared_rigs import running_rig

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

WORKER = """
def handle(request):
    return wire.get("front", "go", None) if request.payload == "wait" else request.payload
stagewire.Stage(handle, concurrency=2).run()
"""


@pytest.fixture(scope="module")
def pods():
    edges = [("a", "b", "1Mi"), ("front", "w", "1Mi"), ("w", "front", "1Mi")]
    with running_rig(edges, ["a", "b", "front", "w"]) as (_, a, b, front, w), program(w, WORKER):
        yield a, b, front


def in_child(work):
    """Fails if `work` raises, or hangs."""
    if (pid := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(40)
        try:
            work()
        except BaseException:  # noqa: BLE001
            os.write(2, traceback.format_exc().encode())
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0


def test_each_way_of_calling_works_in_a_child_and_a_grandchild(pods):
    a, b = pods[0].wire, pods[1].wire

    async def on_loop(sender, receiver):
        await sender.put("b", "k", np.ones(MiB, "u1"))
        assert (await receiver.get("a", "k")).all()
        async with sender.open_stream("b", "s") as writer:
            for n in range(3):
                await writer.send(n)
        assert [chunk async for chunk in receiver.read_stream("a", "s")] == [0, 1, 2]
        await writer.close()

    def use():
        for size in 10, MiB:
            a.put("b", "k", bytes(size))
            assert b.start_get("a", "k").result() == bytes(size)
            a.start_put("b", "k", bytes(size)).result()
            assert b.get("a", "k") == bytes(size)
        asyncio.run(on_loop(stagewire.AsyncWire(a), stagewire.AsyncWire(b)))

    use()
    in_child(lambda: (use(), in_child(use), a.close(), b.close()))
    use()


def test_transfers_in_flight_fail_in_the_child_and_go_on_in_the_parent(pods):
    (a, b, _), ended, heard = pods, stagewire.CompletionQueue(), []
    a.wire.put("b", "full", bytes(4 * MiB))
    earlier = b.wire.start_get("a", "absent", 0)
    earlier.exception()
    put = ended.add(a.wire.start_put("b", "k", bytes(MiB), None))
    get = ended.add(b.wire.start_get("a", "k", None))
    get.add_done_callback(heard.append)

    def child():
        assert ended.poll(None) == [put, get]
        for transfer in put, get:
            assert transfer.done()
            assert not transfer.cancel()
            with pytest.raises(stagewire.AgentUnavailable, match="before a fork"):
                transfer.result()
        assert isinstance(earlier.exception(), stagewire.Timeout)
        assert heard == []
        assert a.wire.close(None) == []

    in_child(child)
    a.wire.discard("b", "full")
    assert get.result() == bytes(MiB)
    wait_until(lambda: heard == [get])


def test_a_fork_on_a_running_loop_leaves_its_calls_alone(pods):
    a, b, _ = pods

    async def main(wire):
        waiting = asyncio.ensure_future(wire.get("a", "parent's", None))
        await asyncio.to_thread(wait_until, lambda: inbound(b).waiting)
        a.wire.put("b", "child's", 1)
        in_child(lambda: asyncio.run(wire.get("a", "child's")))
        a.wire.put("b", "parent's", 2)
        return await waiting

    assert asyncio.run(main(stagewire.AsyncWire(b.wire))) == 2


def test_a_child_cannot_write_to_or_abort_its_parents_streams(pods):
    a, b, _ = pods
    open_, ended = a.wire.open_stream("b", "open"), a.wire.open_stream("b", "ended")
    ticket = open_.send(1)
    ended.send(1, last=True)

    def child():
        calls = [lambda: open_.send(2), open_.reserve, open_.end, ticket.wait]
        for call in *calls, lambda: ended.close(0):
            with pytest.raises(stagewire.StreamAborted, match="before a fork"):
                call()
        open_.abort()
        a.wire.close()

    in_child(child)
    open_.send(3, last=True)
    assert list(b.wire.read_stream("a", "open")) == [1, 3]
    assert list(b.wire.read_stream("a", "ended")) == [1]


def test_callers_work_in_a_child_which_leaves_its_parents_requests_alone(pods):
    wire = pods[2].wire
    caller, for_asyncio = stagewire.Caller(wire=wire), stagewire.AsyncCaller(wire=wire)

    async def on_loop(each):
        return (await (await each.submit(2, timeout=60)).result()).value

    def use():
        assert caller.submit(1, timeout=60).result().value == 1
        assert asyncio.run(on_loop(for_asyncio)) == 2

    def child():
        with pytest.raises(stagewire.AgentUnavailable, match="before a fork"):
            waiting.result()
        use()
        assert asyncio.run(on_loop(stagewire.AsyncCaller(wire=wire))) == 2
        assert caller.close(None) == []

    use()
    waiting = caller.submit("wait")
    in_child(child)
    wire.put("w", "go", "done")
    assert waiting.result().value == "done"
    use()
    caller.close()
    asyncio.run(for_asyncio.close())


FORK = """
import os
def in_child(line):
    if (pid := os.fork()) == 0:
        try:
            print(repr(eval(line)))
        except stagewire.StagewireError as error:
            print(repr(f"{type(error).__name__}: {error}"))
        os._exit(0)
    os.waitpid(pid, 0)
"""


def test_a_child_reads_with_an_engine_of_its_own(rank, edge):
    _, a, b = edge(engine="Mooncake")
    sender, receiver = rank(a), rank(b, FORK)
    sender("put('first'), put('second'), put('third')")
    assert receiver("got('first')") is True
    assert receiver("""in_child("got('second')")""") is True
    assert receiver.result() is None
    assert receiver("got('third')") is True
