"""The kinds of call, and meetings of workers."""

import contextlib
import functools
import gc
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

import torch

from tensorcall._core import native
from tensorcall._futures import Future
from tensorcall._typed import functions
from tensorcall.rpc._agent import (
    WorkerInfo,
    _get_current_rpc_agent,
    _is_current_rpc_agent_set,
    get_rpc_timeout,
    get_worker_info,
    get_workers,
    shutdown,
)
from tensorcall.rpc._rref import (
    PyRRef,
    RRef,
    call_by_name,
    check_mode,
    pickled_result,
    typed_future,
)
from tensorcall.rpc._stream import Stream
from tensorcall.rpc.constants import DEFAULT_SHUTDOWN_TIMEOUT, UNSET_RPC_TIMEOUT
from tensorcall.rpc.internal import ASYNC, REMOTE, STREAM, SYNC, _internal_rpc_pickler

__all__ = [
    "AllGatherStates",
    "PyRRef",
    "RRef",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_is_current_rpc_agent_set",
    "get_rpc_timeout",
    "get_worker_info",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

P = ParamSpec("P")
R = TypeVar("R")
Worker = str | int | WorkerInfo

_default_pickler = _internal_rpc_pickler
_thread_local_var = threading.local()


def rpc_sync(
    to: Worker,
    func: Callable[..., Any] | str,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Any:
    """Runs `func(*args, **kwargs)` on a worker, and returns its result or raises its exception.

    `to` is a name, a rank or a WorkerInfo. `timeout` is in seconds, and 0 is unlimited.
    `func` may also be the name of a C++ worker's function, or of one that `export` has registered.

    >>> rpc.rpc_sync("worker1", lambda x: 2 * x, args=(torch.ones(2),))
    tensor([2., 2.])
    """
    return _call(SYNC, to, func, args, kwargs, timeout)


def rpc_async(
    to: Worker,
    func: Callable[..., Any] | str,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Future[Any]:
    """Starts the call of `rpc_sync`, and returns a future. The arguments may be changed at once.

    >>> future = rpc.rpc_async("worker1", max, args=(1, 2))
    >>> future.wait()  # Or, in a coroutine: await future
    2
    """
    future: Future[Any] = _call(ASYNC, to, func, args, kwargs, timeout)
    if (futures := getattr(_thread_local_var, "future_list", None)) is not None:
        futures.append(future)
    return future


def remote(
    to: Worker,
    func: Callable[..., Any] | str,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> RRef[Any]:
    """Starts the call of `rpc_sync`, and returns a reference to its result, which stays there.

    The timeout covers the delivery of the request, and not the work.

    >>> layer = rpc.remote("worker1", torch.nn.Linear, args=(4, 2))
    >>> layer.rpc_sync().forward(torch.ones(4)).shape
    torch.Size([2])
    """
    return _call(REMOTE, to, func, args, kwargs, timeout)  # type: ignore[no-any-return]


def rpc_stream(
    to: Worker,
    func: Callable[..., Any] | str,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Stream[Any]:
    """Starts a generator on a worker, and returns its values. The timeout applies to each.

    >>> list(rpc.rpc_stream("worker1", range, args=(3,)))
    [0, 1, 2]
    """
    return _call(STREAM, to, func, args, kwargs, timeout)  # type: ignore[no-any-return]


def broadcast(
    workers: Iterable[Worker],
    func: Callable[..., Any] | str,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> list[Future[Any]]:
    """Does `rpc_async` for each of the workers, but encodes and copies the arguments once.

    >>> torch.futures.wait_all(rpc.broadcast(actors, load, args=(policy.state_dict(),)))
    """
    if isinstance(workers, str):
        raise TypeError(f"workers must be a list of them, not the str {workers!r}")
    targets = [_target(worker) for worker in workers]
    if not isinstance(func, str):
        name, request = _pickled(func, args, kwargs)
        return [Future(one) for one in native.broadcast(targets, name, None, request, timeout)]
    if not targets:
        return []
    overloads, failures = functions.find_on_any(targets, func, timeout)
    if failures:
        return [Future(failure) for failure in failures]
    function, pieces = functions.choose(overloads, args, kwargs)
    check_mode(ASYNC, function)
    kind = function.readable_result
    outcomes = native.broadcast(targets, function.name, function.signature, pieces, timeout)
    return [typed_future(outcome, kind) for outcome in outcomes]


def list_functions(to: Worker, timeout: float = UNSET_RPC_TIMEOUT) -> list[tuple[str, str]]:
    """Returns the name and the signature of all that a worker has registered or exported.

    >>> rpc.list_functions("sim")
    [('app::Env::step', '(i64) -> f64'), ('new app::Env', '(integer)')]
    """
    return [(one.name, one.signature) for one in functions.listing_of(_target(to), timeout).users]


def barrier(
    members: Iterable[Worker] = (), tag: str = "", timeout: float = UNSET_RPC_TIMEOUT
) -> None:
    """Returns once these workers, or all, have called this with the same tag, in either language."""
    native.barrier([get_worker_info(_target(member)).name for member in members], tag, timeout)


def _call(mode: int, to: Any, func: Any, args: Any, kwargs: Any, timeout: float) -> Any:
    if not isinstance(func, str):
        name, request = _pickled(func, args, kwargs)
        return pickled_result(mode, native.call(mode, _target(to), name, None, request, timeout))
    to = _target(to)
    listing = functions.listing_of(to, timeout)

    def send(name: str, signature: str, pieces: list[Any]) -> Any:
        return native.call(mode, to, name, signature, pieces, timeout)

    return call_by_name(mode, listing, listing.find(func), args, kwargs, send)


def _target(to: Any) -> str | int:
    if isinstance(to, str):
        return to
    if isinstance(to, WorkerInfo):
        return to.name
    try:
        return operator.index(to)
    except TypeError:
        raise ValueError(f"{to!r} is not a worker's name, rank or WorkerInfo") from None


def _pickled(func: Any, args: Any, kwargs: Any) -> tuple[str, Any]:
    if not callable(func):
        raise TypeError(f"func must be callable or a name, and is a {type(func).__name__}")
    name = getattr(func, "__qualname__", None)
    request = _default_pickler.serialize((func, () if args is None else args, kwargs or {}))
    return name if type(name) is str else type(func).__name__, request


def _all_gather(
    obj: R, worker_names: Iterable[str] | None = None, timeout: float = UNSET_RPC_TIMEOUT
) -> dict[str, R]:
    """Returns the object of each of these workers, or of all, once each has called this.

    By default it waits for as long as they are all alive.
    """
    members = {get_worker_info(name) for name in worker_names} if worker_names else get_workers()
    names = [member.name for member in sorted(members, key=lambda member: member.id)]
    values = native.all_gather(obj, names, 0 if timeout == UNSET_RPC_TIMEOUT else timeout)
    return dict(zip(names, values, strict=True))


def _barrier(worker_names: Iterable[str]) -> None:
    barrier(worker_names, timeout=0)


def _wait_all_workers(timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    barrier(timeout=0 if timeout == UNSET_RPC_TIMEOUT else timeout)


def _delete_all_user_and_unforked_owner_rrefs() -> None:
    """Lets go of the references that only cycles keep. `shutdown` frees the rest by itself.

    `torch.testing._internal.distributed` cannot be imported without this name.
    """
    gc.collect()


class AllGatherStates:
    """What libraries keep for each round of an all-gather of their own."""

    def __init__(self) -> None:
        self.gathered_objects: dict[str, Any] = {}
        self.proceed_signal = threading.Event()


def _require_initialized(func: Callable[P, R]) -> Callable[P, R]:
    """Makes a function raise a UsageError unless `init_rpc` has been called."""

    @functools.wraps(func)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        _get_current_rpc_agent()
        return func(*args, **kwargs)

    return checked


@contextlib.contextmanager
def _wait_all() -> Iterator[None]:
    """At the end of a `with` block, waits for each `rpc_async` that this thread has made in it."""
    futures: list[Any] = []
    _thread_local_var.future_list = futures
    try:
        yield
    finally:
        del _thread_local_var.future_list
        torch.futures.wait_all(futures)


@contextlib.contextmanager
def _use_rpc_pickler(rpc_pickler: Any) -> Iterator[None]:
    """Pickles the calls of a `with` block by `rpc_pickler.serialize`."""
    global _default_pickler
    outer, _default_pickler = _default_pickler, rpc_pickler
    try:
        yield
    finally:
        _default_pickler = outer
