"""Runs the generators behind streams. The extension calls `step` for each value, and `close`."""

from collections.abc import AsyncIterable, Iterable
from typing import Any

from tensorcall._core import native
from tensorcall._errors import UsageError
from tensorcall._typed import functions, wire

# A value travels as an optional, which is empty at the end.
_PRESENT, _END = b"\1", b"\0"


def make(values: Any, in_turn: bool = False, kind: wire.Type = wire.PICKLE) -> Any:
    if isinstance(values, Iterable):
        return _Producer(values, kind)
    if not isinstance(values, AsyncIterable):
        raise TypeError(
            "rpc_stream needs a generator, or a function that returns something to iterate over"
        )
    if in_turn:
        raise UsageError("the code of an async generator could not keep to its object's turn")
    return _AsyncProducer(values, kind)


def _pieces_of(kind: wire.Type, value: Any) -> wire.Pieces:
    return [_PRESENT, *functions.encode(kind, value, "a stream's value")]


class _Producer:
    def __init__(self, values: Iterable[Any], kind: wire.Type) -> None:
        self._values = iter(values)
        self._kind = kind

    def step(self) -> wire.Pieces:
        for value in self._values:
            return _pieces_of(self._kind, value)
        return [_END]

    def close(self) -> None:
        if hasattr(self._values, "close"):
            self._values.close()


class _AsyncProducer:
    """One task runs the whole generator, so that what it sets up lasts from value to value."""

    def __init__(self, values: AsyncIterable[Any], kind: wire.Type) -> None:
        import asyncio  # Few programs need it, and it is slow to import.

        from tensorcall import _event_loop

        self._loop = _event_loop.running_loop()
        self._wanted: asyncio.Queue[native.Completion] = asyncio.Queue()
        self._cancel = _event_loop.start(self._produce(values, kind), lambda _: None)

    def step(self) -> native.Outcome:
        reply = native.Completion()
        self._loop.call_soon_threadsafe(self._wanted.put_nowait, reply)
        return reply.outcome()

    def close(self) -> None:
        self._cancel()

    async def _produce(self, values: AsyncIterable[Any], kind: wire.Type) -> None:
        iterator = aiter(values)
        reply = native.Completion()
        try:
            reply = await self._wanted.get()
            async for value in iterator:
                reply.set_pieces(_pieces_of(kind, value))
                reply = await self._wanted.get()
            reply.set_pieces([_END])
        except BaseException as error:  # noqa: BLE001
            reply.set_exception(error)  # This does nothing if the reply has its value.
        finally:
            if hasattr(iterator, "aclose"):
                await iterator.aclose()
