"""A link with a delay, as a forwarder on loopback: it needs nothing of the kernel."""

import asyncio
import contextlib
import threading
from functools import partial

import uvloop


class DelayedLink:
    def __init__(self, round_trip: float) -> None:
        self._delay, self._loop = round_trip / 2, uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def listen(self, port: int) -> int:
        """Returns a port that leads to this one."""
        starting = asyncio.start_server(partial(self._forward, port), "127.0.0.1", 0)
        server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        return int(server.sockets[0].getsockname()[1])

    async def _forward(
        self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def write() -> None:
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - self._loop.time())
                writer.write(item[1])
            writer.close()

        writing = asyncio.ensure_future(write())
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                queue.put_nowait((self._loop.time() + self._delay, data))
        queue.put_nowait((0.0, b""))
        await writing
