"""References to values that stay on their owners."""

import contextlib
import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import torch

from tensorcall import _pickling
from tensorcall._core import native
from tensorcall._errors import UsageError
from tensorcall._futures import Future
from tensorcall._typed import functions, parsing, wire
from tensorcall.rpc._agent import WorkerInfo
from tensorcall.rpc._stream import Stream
from tensorcall.rpc.constants import UNSET_RPC_TIMEOUT
from tensorcall.rpc.internal import ASYNC, REMOTE, STREAM, SYNC

T = TypeVar("T")

# C++ knows a reference to a Python object by this class.
_PYTHON = "Python"


class RRef(Generic[T]):
    """A reference to a value on one worker, its owner, which frees it when the last one is gone.

    `RRef(value)` makes one that this worker owns, and `remote` one on any. It can be sent in calls.

    >>> numbers = rpc.remote("worker1", list, args=([3, 1, 2],))
    >>> numbers.rpc_sync().sort()
    >>> numbers.to_here()
    [1, 2, 3]
    """

    _takes_turns = False
    # This is None for a Python object. For a value of C++ it is the class, or empty if unknown.
    _cpp_class: str | None = None

    def __init__(self, value: T, type_hint: Any = None) -> None:
        self._reference = native.Reference(value)

    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        """Waits for the value, and returns a copy, or on the owner the value itself.

        If making the value has failed, this raises that error.
        """
        if self._cpp_class is not None and not self.is_owner():
            return functions.read_any(self._reference.fetch_any(timeout))  # type: ignore[no-any-return]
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

    def rpc_stream(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """Like `rpc_sync`, but the proxy's methods are generators, and return Streams."""
        return _Proxy(self, STREAM, timeout)

    def with_turns(self) -> "RRef[T]":
        """Returns a reference to the same value, whose methods run one at a time.

        Each worker's calls through such references start in the order that it made them. Calls
        through other references still run beside them.

        >>> counter = rpc.remote("worker1", Counter).with_turns()
        """
        return adopt(self._reference, True, self._cpp_class)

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
        return adopt, (self._reference, self._takes_turns, self._cpp_class)

    def _own_wire_name(self) -> str:
        if self._cpp_class == "":
            raise UsageError(
                "the C++ type of this reference's value is not known here, since the signature of "
                "the function that made it gives only its fields; publish it from C++"
            )
        return f"rref<{self._cpp_class or _PYTHON}>"

    @staticmethod
    def _wire_name(value_type: Any, _: Callable[[Any], str]) -> str:
        if typing.get_origin(value_type) is typing.Annotated:
            return f"rref<{typing.get_args(value_type)[1]}>"
        if value_type in (torch.Tensor, torch.nn.Parameter):
            return "rref<at::Tensor>"
        raise TypeError('an RRef needs its C++ class, as in RRef[Annotated[object, "app::Env"]]')

    def _root(self) -> torch.Tensor:
        value = self.to_here()
        if not isinstance(value, torch.Tensor):
            raise UsageError(f"backward needs a tensor, and the value is a {type(value).__name__}")
        return value


PyRRef = RRef


def adopt(
    reference: native.Reference, takes_turns: bool = False, cpp_class: str | None = None
) -> RRef[Any]:
    rref: RRef[Any] = object.__new__(RRef)
    rref._reference = reference
    rref._takes_turns = takes_turns
    rref._cpp_class = cpp_class
    return rref


class RefType(wire.Type):
    """A reference to a Python object passes for any, since it is converted when it is fetched."""

    natural = RRef

    def __init__(self, name: str, cpp_class: str, _: Callable[[], wire.Type]) -> None:
        super().__init__(name)
        self._cpp_class = None if cpp_class == _PYTHON else cpp_class

    def write(self, value: Any, out: wire.Pieces) -> None:
        if value is not None and not isinstance(value, RRef):
            raise self.mismatch(value)
        if value is not None and value._cpp_class not in (None, "", self._cpp_class):
            raise self.mismatch(value, f"it refers to {value._cpp_class}")
        out.append(b"\0" if value is None else value._reference)

    def read(self, source: native.Input) -> Any:
        reference = source.reference()
        return None if reference is None else self.adopt(reference)

    def adopt(self, reference: native.Reference) -> RRef[Any]:
        return adopt(reference, cpp_class=self._cpp_class)


parsing.handles["rref"] = RefType


def pickled_result(mode: int, result: Any) -> Any:
    """Returns what the user gets of that which the extension has returned for a pickled call."""
    if mode == SYNC:
        return result
    return Future(result) if mode == ASYNC else adopt(result) if mode == REMOTE else Stream(result)


def call_by_name(
    mode: int,
    listing: functions.Listing,
    overloads: Sequence[functions.Function],
    args: Any,
    kwargs: Any,
    send: Callable[[str, str, wire.Pieces], Any],
) -> Any:
    """Makes a call of a registered function. `send` takes its name, signature and arguments."""
    function, pieces = functions.choose(overloads, args, kwargs)
    check_mode(mode, function)
    if mode == REMOTE:
        cpp_class = function.class_name or listing.class_of(function.result)
        return adopt(send(function.name, function.signature, pieces), cpp_class=cpp_class)
    kind = function.readable_result
    result = send(function.name, function.signature, pieces)
    if mode == SYNC:
        return functions.read_all(kind, result)
    return typed_future(result, kind) if mode == ASYNC else Stream(result, kind.parts[0])


def check_mode(mode: int, function: functions.Function) -> None:
    if function.class_name and mode != REMOTE:
        raise TypeError(f"{function} is a constructor, so call it with remote")
    if isinstance(function.result, parsing.Stream) != (mode == STREAM):
        advice = "is not a stream" if mode == STREAM else "is a stream, so call it with rpc_stream"
        raise TypeError(f"{function} {advice}")


def typed_future(outcome: native.Outcome, kind: wire.Type) -> Future[Any]:
    outcome.read_with(functions.read_once(functools.partial(functions.read_all, kind)))
    return Future(outcome)


class _Proxy:
    def __init__(self, rref: RRef[Any], mode: int, timeout: float) -> None:
        # The name is mangled, so it hides no method of the value.
        self.__call = rref, mode, timeout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        rref, mode, timeout = self.__call
        if rref._cpp_class is not None and (found := _cpp_method(rref, mode, timeout, name)):
            return found

        def method(*args: Any, **kwargs: Any) -> Any:
            request = _pickling.dumps((name, args, kwargs))
            in_turn = rref._takes_turns
            return pickled_result(
                mode, rref._reference.call(mode, in_turn, name, None, request, timeout)
            )

        return method

    def _reduce_for_rpc(self) -> Any:
        return _Proxy, self.__call


def _cpp_method(rref: RRef[Any], mode: int, timeout: float, name: str) -> Callable[..., Any] | None:
    """Returns None if the value is a Python object after all, whose reference came through C++."""
    owner, cpp_class = rref.owner_name(), rref._cpp_class or ""
    listing = functions.listing_of(owner, timeout)
    found = listing.methods(cpp_class, name)
    if not found and listing.is_python:
        return None
    if not found:
        raise AttributeError(f"{owner} has not registered a method {cpp_class}::{name}")
    if len(found) > 1:
        raise AttributeError(
            f"the C++ class of this reference's value is not known here, and {owner} has "
            + " and ".join(function.name for function in found)
        )

    def send(method: str, signature: str, pieces: wire.Pieces) -> Any:
        return rref._reference.call(mode, False, method, signature, pieces, timeout)

    return lambda *args, **kwargs: call_by_name(mode, listing, found, args, kwargs, send)
