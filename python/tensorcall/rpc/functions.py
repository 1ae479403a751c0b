"""Handlers that answer later: those that return a future, and those that run in batches."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from tensorcall._core import native
from tensorcall._errors import CancelledError
from tensorcall._futures import Future

__all__ = ["Batcher", "async_execution", "batched"]

P = ParamSpec("P")
R = TypeVar("R")


def async_execution(fn: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that returns a `torch.futures.Future`. Its caller gets that one's value.

    The callee's thread is free meanwhile. An `async def` does the same with no mark.

    >>> @rpc.functions.async_execution
    ... def relay(to, x):
    ...     return rpc.rpc_async(to, torch.neg, args=(x,))
    >>> rpc.rpc_sync("worker1", relay, args=("worker2", torch.ones(1)))
    tensor([-1.])
    """

    @functools.wraps(fn)
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        return fn(*args, **kwargs)

    vars(marked)["_wrapped_async_rpc_function"] = fn
    return marked


class Batcher(Generic[P, R]):
    """Gathers calls, stacks their tensors, runs `body` once, and gives each call its row.

    A batch runs once it has `max_size` calls, or its first has waited `max_delay` seconds. Calls
    share one if they differ in nothing but the numbers in their tensors. A local call returns a
    future, and a remote one, of an object's attribute, that future's value.

    >>> class Policy:
    ...     def __init__(self):
    ...         self.act = rpc.Batcher(lambda states: states.argmax(1), max_size=8)
    >>> rpc.remote("worker1", Policy).rpc_sync().act(torch.tensor([0.1, 0.9]))
    tensor(1)
    """

    def __init__(self, body: Callable[P, R], max_size: int = 32, max_delay: float = 0.001) -> None:
        self._wrapped_async_rpc_function = body
        # The garbage collector cannot see into the extension, and `body` may lead back to this.
        myself = weakref.ref(self)

        def run(arguments: tuple[Any, Any]) -> R:
            if (batcher := myself()) is None:
                raise CancelledError("the batcher was destroyed before the batch could run")
            return batcher._wrapped_async_rpc_function(*arguments[0], **arguments[1])

        self._queue = native.Batcher(run, max_size, max_delay)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return Future(self._queue.add((args, kwargs)))


def batched(
    max_size: int = 32, max_delay: float = 0.001
) -> Callable[[Callable[P, R]], Callable[P, Future[R]]]:
    """Puts a function, though not a method, behind a `Batcher`.

    >>> @rpc.functions.batched(max_size=8)
    ... def act(states):
    ...     return states.argmax(1)
    >>> rpc.rpc_sync("worker1", act, args=(torch.tensor([0.1, 0.9]),))
    tensor(1)
    """

    def decorate(body: Callable[P, R]) -> Callable[P, Future[R]]:
        batcher = Batcher(body, max_size, max_delay)

        @functools.wraps(body)
        def add(*args: P.args, **kwargs: P.kwargs) -> Future[R]:
            return batcher(*args, **kwargs)

        return async_execution(add)

    return decorate
