"""The reading end of a stream."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from stagewire.client.opening import Held, Undecodable
from stagewire.client.receiving import Delivery
from stagewire.client.wording import brief, context_of, named
from stagewire.errors import PayloadLost, StagewireError, StreamAborted, UnsupportedValue
from stagewire.protocol.keys import batch_key, plain
from stagewire.protocol.local import Notice, Notify, Receive
from stagewire.streams.batches import SEGMENT_END, Batch
from stagewire.streams.merging import Merger
from stagewire.streams.post import Post

_WALKED_AWAY = "its reader stopped before the end"
_REASON_SECONDS = 1.0


class StreamReader:
    """Iterate over it, on one thread. Closing or dropping it before the end aborts the stream.

    After a Timeout it can be read on.
    """

    def __init__(self, post: Post, stage: str, key: str, timeout: float) -> None:
        self.merger = Merger()
        self.timeout = timeout
        self.held: list[Held] | None = (
            None  # a list: batches stay with the sender, and are put here
        )
        self._post = post
        self._inlet = post.ends.inlet(stage)
        self._key = key
        self._chunks: deque[Any] = deque()
        self._number = 0
        self._source = "", 0, 0  # the sender, the stream and its writer, once they are known
        self._complete = False
        self._failure: StagewireError | None = None
        self._forsaken: weakref.finalize[..., StreamReader] | None = None

    @property
    def ended(self) -> bool:
        """Whether it has been read to its end."""
        return self._complete and not self._chunks

    def __iter__(self) -> StreamReader:
        return self

    def __next__(self) -> Any:
        while self.fill():
            if (chunk := self._chunks.popleft()) is not SEGMENT_END:
                return chunk
        raise StopIteration

    def segment(self) -> Iterator[Any]:
        """The chunks up to the end of this segment, or of the stream."""
        while self.fill() and (chunk := self._chunks.popleft()) is not SEGMENT_END:
            yield chunk

    def merged(self) -> Any:
        """The same as one value, with no row that an earlier call returned. None if it is empty."""
        for chunk in self.segment():
            self.merger.add(chunk)
        return self.merger.take()

    def abort(self, reason: object = "its reader aborted it") -> None:
        """Frees the rest. The writer gets StreamAborted with `reason`. Any thread may call it."""
        if not self._complete and self._failure is None:
            self._failure = StreamAborted(brief(reason))
            self.let_be()
            self._post.tell(self._refusal(brief(reason)))

    def close(self) -> None:
        self.abort(_WALKED_AWAY)

    def __enter__(self) -> StreamReader:
        return self

    def __exit__(
        self, _: type | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        self.abort(_WALKED_AWAY if error is None else error)

    # For the stage runtime

    def follow(self, sender: str, stream: int, writer: int) -> None:
        """Read this stream and no other under the key."""
        self._source = sender, stream, writer

    def unread(self) -> list[Any]:
        """The chunks that `fill` has fetched."""
        chunks, self._chunks = self._chunks, deque()
        return [chunk for chunk in chunks if chunk is not SEGMENT_END]

    def let_be(self) -> None:
        """Dropping it is not to abort the stream."""
        if self._forsaken:
            self._forsaken.detach()

    def fill(self, timeout: float | None = None) -> bool:
        """Wait for something to read. False at the end."""
        while self._needs_batch():
            try:
                wait = self.timeout if timeout is None else timeout
                try:
                    delivery = self._inlet.fetch(self._request(), wait)
                except PayloadLost as lost:
                    delivery = self._ask_again(lost)
                self._accept(delivery)
            except StagewireError as error:
                raise self._failed(error) from None
        return bool(self._chunks)

    async def fill_async(self) -> bool:
        inlet = self._inlet
        while self._needs_batch():
            try:
                try:
                    delivery = await inlet.fetch_async(self._request(), self.timeout, inlet.place)
                except PayloadLost as lost:
                    delivery = self._ask_again(lost)
                self._accept(delivery)
            except StagewireError as error:
                raise self._failed(error) from None
        return bool(self._chunks)

    def _needs_batch(self) -> bool:
        if self._failure:
            raise self._named(self._failure)
        return not self._chunks and not self._complete

    def _request(self) -> Receive:
        (sender, stream, writer), hold = self._source, self.held is not None
        key = batch_key(self._key, stream, self._number)
        return Receive(self._inlet.stage, key, 0, 0, hold, sender, stream, writer)

    def _ask_again(self, lost: PayloadLost) -> Delivery:
        """A batch that vanishes on its way was mostly withdrawn by an abort, whose reason
        we want.
        """
        try:
            return self._inlet.fetch(self._request(), _REASON_SECONDS)
        except TimeoutError:
            raise StreamAborted(str(lost)) from None

    def _accept(self, delivery: Delivery) -> None:
        if delivery.held and self.held is not None:
            self.held.append(delivery.held)
        elif delivery.held:
            delivery.held.settle(consumed=True)
        if isinstance(delivery.value, Undecodable):
            raise delivery.value.error
        batch = Batch.read(delivery.value)
        self._source, self._number = (delivery.sender, batch.stream, batch.writer), self._number + 1
        self._chunks += list(batch.chunks(self._inlet.place))
        self._complete = batch.last
        if batch.last:
            self.let_be()
        elif self._forsaken is None:
            self._post.start()
            self._forsaken = weakref.finalize(
                self, self._post.tell_later, self._refusal(_WALKED_AWAY)
            )
            self._forsaken.atexit = False

    def _failed(self, error: StagewireError) -> StagewireError:
        if isinstance(error, UnsupportedValue):
            self.abort(error)
        if isinstance(error, (StreamAborted, UnsupportedValue)):
            self._failure = error
            self.let_be()
        return self._named(error)

    def _refusal(self, reason: str) -> Notify:
        sender, stream, _ = self._source
        return Notify(self._inlet.stage, Notice(self._key, reason, stream), True, sender)

    def _named(self, error: StagewireError) -> StagewireError:
        here = self._post.ends.connections.welcome.stage
        return named(context_of("stream", plain(self._key), self._inlet.stage, here), error)
