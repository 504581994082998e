import asyncio

from stagewire_operator.cluster.queue import WorkQueue


def test_requests_coalesce_failures_are_retried_and_keys_do_not_wait_for_each_other():
    runs = []

    async def scenario():
        started, release, finished = asyncio.Event(), asyncio.Event(), asyncio.Queue()

        async def work(key):
            runs.append(key)
            if key == "slow":
                started.set()
                await release.wait()
            elif runs.count(key) == 1:
                raise OSError("passing")
            finished.put_nowait(key)

        queue = WorkQueue(work)
        queue.add("slow")
        await started.wait()
        for key in ("slow", "slow", "slow", "failing"):
            queue.add(key)
        assert await finished.get() == "failing"
        release.set()
        assert [await finished.get(), await finished.get()] == ["slow", "slow"]
        await queue.close()

    asyncio.run(scenario())
    assert runs == ["slow", "failing", "failing", "slow"]
