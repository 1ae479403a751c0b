"""Runs the functions and methods that peers call. The extension calls this on its pool."""

import functools
import logging
import traceback
from collections.abc import Callable
from types import CoroutineType
from typing import Any

import torch

from tensorcall import _exceptions, _pickling, _producers
from tensorcall._core import native
from tensorcall._errors import UsageError
from tensorcall._typed import functions

Encode = Callable[[Any], list[Any]]

_log = logging.getLogger("tensorcall")


def install() -> None:
    native.set_hooks(
        _pickling.dumps,
        _pickling.loads,
        _exceptions.pack,
        _exceptions.unpack,
        _run_function,
        _run_method,
        _producers.make,
        functions.encode_as,
    )


def _run_function(data: bytes, parts: list[Any]) -> Any:
    try:
        function, args, kwargs = _pickling.loads(data, parts)
        return result_of(function, function(*args, **kwargs))
    except Exception as error:
        report(error)
        raise


def _run_method(data: bytes, parts: list[Any], target: Any, in_turn: bool) -> Any:
    try:
        name, args, kwargs = _pickling.loads(data, parts)
        method = getattr(target, name)
        result = method(*args, **kwargs)
        if in_turn and type(result) is CoroutineType:
            result.close()
            raise UsageError(f"{name} is an async def, whose code could not keep to the turn")
        return result_of(method, result)
    except Exception as error:
        report(error)
        raise


def result_of(function: Callable[..., Any], result: Any, encode: Encode | None = None) -> Any:
    """Returns the result, or an Outcome if the reply is to wait for one. Either may be encoded."""
    if type(result) is CoroutineType:
        from tensorcall import _event_loop  # It imports asyncio, which few programs need.

        reply = native.Completion()
        _event_loop.start(result, functools.partial(_finish, reply, encode))
        return reply.outcome()
    if not hasattr(function, "_wrapped_async_rpc_function"):
        return result if encode is None else encode(result)
    if not isinstance(result, torch._C.Future):
        raise UsageError(
            "a function marked with async_execution must return a torch.futures.Future, and this "
            f"one returned a {type(result).__name__}"
        )
    reply = native.Completion()
    result.add_done_callback(lambda done: _finish(reply, encode, done.wait))
    return reply.outcome()


def _finish(reply: native.Completion, encode: Encode | None, get_result: Callable[[], Any]) -> None:
    try:
        if encode is None:
            reply.set_result(get_result())
        else:
            reply.set_pieces(encode(get_result()))
    except BaseException as error:  # noqa: BLE001
        report(error)
        reply.set_exception(error)


def report(error: BaseException) -> None:
    # As in torch, the callee shows the exception too, since nobody may wait for the call.
    # A record that held the exception itself would keep the call's arguments alive.
    text = "".join(traceback.format_exception(error)).rstrip()
    _log.warning("a remote call has failed here\n%s", text)
