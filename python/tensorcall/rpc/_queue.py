"""A bounded queue that any worker can push to and pop from."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from tensorcall._core import native
from tensorcall._errors import CancelledError, Error, UsageError
from tensorcall._futures import Future
from tensorcall._typed import annotations, functions, parsing, wire
from tensorcall.rpc._agent import WorkerInfo
from tensorcall.rpc.constants import UNSET_RPC_TIMEOUT

T = TypeVar("T")


class Queue(Generic[T]):
    """A queue that lives on the worker that makes it. It can be sent in calls, and published.

    Its items are pickled, unless it has an `item_type`: an annotation, as for `export`. C++ workers
    can use only a queue that has one.

    >>> queue = rpc.Queue(64)
    >>> rpc.rpc_sync("worker1", rpc.Queue.push, args=(queue, "done"))
    >>> queue.pop()
    'done'
    """

    def __init__(self, capacity: int, item_type: Any = None) -> None:
        self._item_type = item_type
        self._kind = wire.PICKLE if item_type is None else annotations.type_of(item_type)
        self._reference = native.make_queue(operator.index(capacity))

    def push(self, item: T, timeout: float = UNSET_RPC_TIMEOUT) -> None:
        """Waits for room, and stores a copy. Raises a QueueClosedError once the queue is closed.

        If it raises one of the library's errors, that one's `may_have_been_stored` is False unless
        the owner was lost or silent.
        """
        outcome = self._push(item, timeout)
        try:
            outcome.wait()
        except BaseException:
            outcome.cancel()
            raise

    def push_async(self, item: T, timeout: float = UNSET_RPC_TIMEOUT) -> Future[None]:
        """Cancelling the future asks the owner to drop the item. If that is too late, it succeeds."""
        return Future(self._push(item, timeout))

    def pop(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        """Waits for the oldest item. Raises a QueueClosedError once the queue is closed and empty.

        A pop that times out, or whose wait Ctrl-C ends, takes nothing.
        """
        pop = _Pop(self)
        try:
            return pop.start(timeout).wait()  # type: ignore[no-any-return]
        except BaseException:
            pop.undo()
            raise

    def pop_async(self, timeout: float = UNSET_RPC_TIMEOUT) -> Future[T]:
        """It takes nothing if its future is cancelled, or is dropped with its item unread."""
        return _PopFuture(_Pop(self), timeout)

    def size(self) -> int:
        """Returns how many items it holds."""
        return native.queue_size(self._reference)

    def close(self) -> None:
        """Fails the pushes that wait and all later ones. Its items can still be popped."""
        native.close_queue(self._reference)

    def owner(self) -> WorkerInfo:
        return WorkerInfo(*self._reference.owner())

    def __repr__(self) -> str:
        return f"Queue(owner={self.owner().name!r}, items={self._kind.name!r})"

    def __reduce__(self) -> NoReturn:
        raise UsageError("a Queue can be pickled or copied only as a part of a remote call")

    def _push(self, item: T, timeout: float) -> native.Outcome:
        return native.push(self._reference, functions.encode(self._kind, item, "item"), timeout)

    def _reduce_for_rpc(self) -> Any:
        return _adopt_sent, (self._reference, self._kind.name, self._item_type)

    def _own_wire_name(self) -> str:
        return f"queue<{self._kind.name}>"

    @staticmethod
    def _wire_name(item_type: Any, name_of: Callable[[Any], str]) -> str:
        return f"queue<{'pickle' if item_type in (Any, object) else name_of(item_type)}>"


class _Claim:
    """Gives a popped item to whichever comes first: its readers, or the thread that returns it."""

    def __init__(self, kind: wire.Type) -> None:
        self._read = functions.read_once(functools.partial(functions.read_all, kind))
        self._lock = threading.Lock()
        self._is_decided = False
        self._returner: int | None = None
        self.returned: list[Any] = []

    def take_back(self) -> bool:
        with self._lock:
            is_first, self._is_decided = not self._is_decided, True
            if is_first:
                self._returner = threading.get_ident()
            return is_first

    def __call__(self, source: native.Input) -> Any:
        with self._lock:
            self._is_decided = True
        if self._returner is None:
            return self._read(source)
        if self._returner == threading.get_ident():
            self.returned[:] = [self._read(source)]
        raise CancelledError("the pop was cancelled; no item was taken")


class _Pop:
    def __init__(self, queue: Queue[Any]) -> None:
        self._queue = queue
        self._claim = _Claim(queue._kind)
        self._outcome: native.Outcome | None = None

    def start(self, timeout: float) -> native.Outcome:
        self._outcome = native.pop(self._queue._reference, timeout)
        self._outcome.read_with(self._claim)
        return self._outcome

    def undo(self) -> None:
        """Cancels it, or returns an item that has come and that nobody has read."""
        if self._outcome is None or self._outcome.cancel() or not self._claim.take_back():
            return
        self._outcome.read_with(self._claim)  # Ctrl-C may have cut `start` short.
        with contextlib.suppress(Exception):
            self._outcome.wait()
        for item in self._claim.returned:
            pieces = functions.encode(self._queue._kind, item, "item")
            native.put_back(self._queue._reference, pieces, None)


class _PopFuture(Future[T]):
    def __init__(self, pop: _Pop, timeout: float) -> None:
        self._pop = pop
        super().__init__(pop.start(timeout))

    def _give_up(self) -> None:
        self._pop.undo()

    def __del__(self) -> None:
        with contextlib.suppress(Error):  # This worker may have stopped.
            self._pop.undo()


def _adopt(reference: native.Reference, kind: wire.Type, item_type: Any = None) -> Queue[Any]:
    queue: Queue[Any] = object.__new__(Queue)
    queue._reference, queue._kind, queue._item_type = reference, kind, item_type
    return queue


def _adopt_sent(reference: native.Reference, name: str, item_type: Any) -> Queue[Any]:
    kind = parsing.parse(name) if item_type is None else annotations.type_of(item_type)
    return _adopt(reference, kind, item_type)


class QueueType(wire.Type):
    natural = Queue

    def __init__(self, name: str, _: str, parse_item: Callable[[], wire.Type]) -> None:
        super().__init__(name)
        self._item = parse_item()

    def write(self, value: Any, out: wire.Pieces) -> None:
        if value is not None and not (
            isinstance(value, Queue) and value._kind.name == self._item.name
        ):
            raise self.mismatch(value)
        out.append(b"\0" if value is None else value._reference)

    def read(self, source: native.Input) -> Any:
        reference = source.reference()
        return None if reference is None else self.adopt(reference)

    def adopt(self, reference: native.Reference) -> Queue[Any]:
        return _adopt(reference, self._item)


parsing.handles["queue"] = QueueType
