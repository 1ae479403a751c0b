"""The reader's end of a stream."""

from typing import Generic, TypeVar

from tensorcall._core import native
from tensorcall._futures import Future
from tensorcall._typed import functions, wire

T = TypeVar("T")


class Stream(Generic[T]):
    """The values of a generator on another worker, for a `for` or an `async for` loop.

    The generator runs only a bounded way ahead of the loop. Its exception is raised after the values
    before it. Dropping or closing the stream closes the generator.

    >>> for square in rpc.rpc_stream("worker1", squares, args=(3,)):
    ...     print(square)
    """

    def __init__(self, reader: native.StreamReader, kind: wire.Type = wire.PICKLE) -> None:
        self._reader = reader
        self._kind = kind
        self._has_ended = False
        # A wait that Ctrl-C has ended goes on at the next call, so that no value is lost.
        self._awaited: native.Outcome | None = None

    def __iter__(self) -> "Stream[T]":
        return self

    def __next__(self) -> T:
        if self._has_ended:
            raise StopIteration
        if self._awaited is None:
            self._awaited = self._reader.next()
        try:
            source = self._awaited.wait()
        except Exception:
            self._has_ended = True
            raise
        self._awaited = None
        if source.take(1) == b"\0":
            self._has_ended = True
            raise StopIteration
        return functions.read_all(self._kind, source)  # type: ignore[no-any-return]

    def __aiter__(self) -> "Stream[T]":
        return self

    async def __anext__(self) -> T:
        """A wait that is cancelled, as by `asyncio.wait_for`, loses no value."""
        if not self._has_ended:
            if self._awaited is None:
                self._awaited = self._reader.next()
            if not self._awaited.done():
                await Future(native.collect([self._awaited], None))._done()
        try:
            return next(self)
        except StopIteration:
            raise StopAsyncIteration from None

    def close(self) -> None:
        """Gives up the values that have not been read."""
        self._has_ended = True
        self._reader.close()

    def __enter__(self) -> "Stream[T]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
