"""References to values that stay on their owners."""

import contextlib
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import torch

from tensorcall import _pickling
from tensorcall._core import native
from tensorcall._errors import UsageError
from tensorcall._futures import Future
from tensorcall.rpc._agent import WorkerInfo
from tensorcall.rpc.constants import UNSET_RPC_TIMEOUT
from tensorcall.rpc.internal import ASYNC, REMOTE, SYNC

T = TypeVar("T")


class RRef(Generic[T]):
    """A reference to a value on one worker, its owner, which frees it when the last one is gone.

    `RRef(value)` makes one that this worker owns, and `remote` one on any. It can be sent in calls.

    >>> numbers = rpc.remote("worker1", list, args=([3, 1, 2],))
    >>> numbers.rpc_sync().sort()
    >>> numbers.to_here()
    [1, 2, 3]
    """

    _takes_turns = False

    def __init__(self, value: T, type_hint: Any = None) -> None:
        self._reference = native.Reference(value)

    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        """Waits for the value, and returns a copy, or on the owner the value itself.

        If making the value has failed, this raises that error.
        """
        return self._reference.to_here(timeout)  # type: ignore[no-any-return]

    def local_value(self) -> T:
        """Waits for the value, and returns it. Only the owner can do this."""
        return self._reference.local_value(None)  # type: ignore[no-any-return]

    def owner(self) -> WorkerInfo:
        return WorkerInfo(*self._reference.owner())

    def owner_name(self) -> str:
        return self._reference.owner()[0]

    def is_owner(self) -> bool:
        return self._reference.is_owner()

    def confirmed_by_owner(self) -> bool:
        """Returns whether the owner knows of this reference. That is so for a handler's."""
        return self._reference.is_confirmed()

    def rpc_sync(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """Returns a proxy whose methods run the value's on the owner, and return their results."""
        return _Proxy(self, SYNC, timeout)

    def rpc_async(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """Like `rpc_sync`, but the proxy's methods return futures."""
        return _Proxy(self, ASYNC, timeout)

    def remote(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """Like `rpc_sync`, but the proxy's methods leave their results there, behind RRefs."""
        return _Proxy(self, REMOTE, timeout)

    def with_turns(self) -> "RRef[T]":
        """Returns a reference to the same value, whose methods run one at a time.

        Each worker's calls through such references start in the order that it made them. Calls
        through other references still run beside them.

        >>> counter = rpc.remote("worker1", Counter).with_turns()
        """
        return adopt(self._reference, takes_turns=True)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Runs a backward pass from the value, a scalar, in that context.

        With no context, which only the owner may choose, it is `local_value().backward()`.
        """
        if dist_autograd_ctx_id == -1:
            if not self.is_owner():
                raise UsageError(f"backward from a value on {self.owner_name()} needs a context")
            self._root().backward(retain_graph=retain_graph)  # type: ignore[no-untyped-call]
            return
        # A scalar that is fetched in the context is a root whose gradient goes to its owner.
        with (
            contextlib.closing(native.InContext(dist_autograd_ctx_id)),
            torch.inference_mode(False),
        ):
            native.backward(dist_autograd_ctx_id, [self._root()], retain_graph)

    def __repr__(self) -> str:
        return f"RRef(owner={self.owner_name()!r})"

    def __reduce__(self) -> NoReturn:
        raise UsageError("an RRef can be pickled or copied only as a part of a remote call")

    def _reduce_for_rpc(self) -> Any:
        return adopt, (self._reference, self._takes_turns)

    def _root(self) -> torch.Tensor:
        value = self.to_here()
        if not isinstance(value, torch.Tensor):
            raise UsageError(f"backward needs a tensor, and the value is a {type(value).__name__}")
        return value


PyRRef = RRef


def adopt(reference: native.Reference, takes_turns: bool = False) -> RRef[Any]:
    rref: RRef[Any] = object.__new__(RRef)
    rref._reference = reference
    rref._takes_turns = takes_turns
    return rref


class _Proxy:
    def __init__(self, rref: RRef[Any], mode: int, timeout: float) -> None:
        # The name is mangled, so it hides no method of the value.
        self.__call = rref, mode, timeout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        rref, mode, timeout = self.__call

        def method(*args: Any, **kwargs: Any) -> Any:
            request = _pickling.dumps((name, args, kwargs))
            result = rref._reference.call(mode, rref._takes_turns, name, request, timeout)
            return result if mode == SYNC else Future(result) if mode == ASYNC else adopt(result)

        return method

    def _reduce_for_rpc(self) -> Any:
        return _Proxy, self.__call
