"""The future of a call."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from typing import Any, NoReturn, TypeVar

import torch

from tensorcall._core import native
from tensorcall._errors import UsageError

T = TypeVar("T")
S = TypeVar("S")


class Future(torch.futures.Future[T]):
    """A `torch.futures.Future` that can also be awaited, cancelled, and interrupted by Ctrl-C.

    >>> future = rpc.rpc_async("worker1", torch.add, args=(torch.ones(2), 1))
    >>> future.then(lambda done: done.wait() * 2).wait()
    tensor([4., 4.])
    """

    def __init__(self, outcome: native.Outcome) -> None:
        torch._C.Future.__init__(self, [])
        self._outcome = outcome
        outcome.mirror_to(self)

    def done(self) -> bool:
        """Returns whether the future has its value or its error."""
        return self._outcome.done()

    def wait(self) -> T:
        """Waits, and then returns the value or raises the error. It can be repeated."""
        return self._outcome.wait()  # type: ignore[no-any-return]

    def value(self) -> T:
        """Does what `wait` does, for a future that is done."""
        if not self.done():
            raise UsageError("this future is not done yet; wait() waits for its value")
        return self.wait()

    def cancel(self) -> bool:
        """Fails the future of a call with a CancelledError, and tells the callee.

        A handler that is still queued never starts, and one that runs can ask
        `this_call.cancelled()`. Returns False if the future is done, or is not itself a call's.
        """
        return self._outcome.cancel()

    def add_done_callback(self, callback: Callable[[torch.futures.Future[T]], None]) -> None:
        """Calls `callback(future)` once this is done: at once if it is, and otherwise on the pool.

        The callback runs in the autograd context and the modes that are current now.
        """
        _check_callable(callback)
        scope = native.Scope()
        self._outcome.expect_callback()
        super().add_done_callback(lambda _: scope.run(callback, self))

    def then(self, callback: Callable[[torch.futures.Future[T]], S]) -> "Future[S]":
        """Like `add_done_callback`, but returns a future of what the callback returns.

        As in torch, that future fails with a RuntimeError if the callback raises.
        """
        _check_callable(callback)
        completion = native.Completion()

        def complete(done: torch.futures.Future[T]) -> None:
            try:
                completion.set_result(callback(done))
            except Exception as error:  # noqa: BLE001
                failure = RuntimeError(
                    f"a future's callback raised {type(error).__name__}: {error}"
                )
                failure.__cause__ = error
                completion.set_exception(failure)

        self.add_done_callback(complete)
        return Future(completion.outcome())

    def set_result(self, result: T) -> NoReturn:
        raise UsageError(
            "a Future can only be marked completed once, and this one is by its call or callback; "
            "use a torch.futures.Future of your own"
        )

    set_exception = set_result

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            yield from self._done().__await__()
        return self.wait()

    async def _done(self) -> None:
        import asyncio  # Few programs need it, and it is slow to import.

        loop = asyncio.get_running_loop()
        done = asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop may have closed since.
                loop.call_soon_threadsafe(done.set)

        self.add_done_callback(wake)
        try:
            await done.wait()
        except asyncio.CancelledError:
            self._give_up()
            raise

    def _give_up(self) -> None:
        self.cancel()


def wait_any(futures: Iterable[Future[Any]], timeout: float | None = None) -> int | None:
    """Waits until one of the futures is done, and returns the lowest such index.

    With a timeout, in seconds, it returns None if none is done by then. Zero does not wait.

    >>> futures = [rpc.rpc_async(worker, roll_out) for worker in workers]
    >>> first = futures.pop(rpc.wait_any(futures)).wait()
    """
    outcomes = []
    for future in futures:
        if not isinstance(future, Future):
            raise TypeError(f"wait_any takes the futures of calls, not a {type(future).__name__}")
        outcomes.append(future._outcome)
    return native.first_done(outcomes, timeout)


def collect_all(futures: list[Future[Any]]) -> Future[list[Future[Any]]]:
    """Returns a future of the list, which fails as soon as one in it does."""
    return Future(native.collect([future._outcome for future in futures], list(futures)))


def _check_callable(callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"a callback must be callable, and this is a {type(callback).__name__}")
