"""Carries an exception to another worker, as its own type and with its traceback."""

import contextlib
import pickle
import traceback
from types import FunctionType
from typing import Any

from tensorcall import _pickling
from tensorcall._core import native
from tensorcall._errors import RemoteError, UsageError


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a worker. Its text is the traceback there."""


def pack(error: BaseException) -> tuple[bytes, bytes]:
    """Returns a line for logs and traces, and what `unpack` takes. It raises nothing."""
    summary = traceback.format_exception_only(error)[-1].strip()
    text = "".join(traceback.format_exception(error)).rstrip()
    forms = []
    # SystemExit and its like would end the caller, which has only made a call.
    if isinstance(error, Exception):
        for describe in (_whole, _type_and_text):
            with contextlib.suppress(Exception):
                forms.append(pickle.dumps(_pickling.dumps(describe(error))))
    try:
        worker = native.worker_info(None)[0]
    except UsageError:
        worker = "this worker"
    return summary.encode(errors="replace"), pickle.dumps((worker, summary, text, forms))


def unpack(packed: bytes) -> BaseException:
    worker, summary, text, forms = pickle.loads(packed)
    cause = RemoteTraceback(f"On {worker}:\n{text}")
    for form in forms:
        # The class may be missing here, or its state may refuse to load.
        with contextlib.suppress(Exception):
            build, arguments = _pickling.loads(*pickle.loads(form))
            error: BaseException = build(*arguments)
            error.__cause__ = cause
            return error
    fallback = RemoteError(f"{worker} raised {summary}")
    fallback.worker = worker
    fallback.__cause__ = cause
    return fallback


def _whole(error: Exception) -> Any:
    kind = type(error)
    # The standard way calls the constructor with `args`, which seldom are what it was given.
    if isinstance(kind.__init__, FunctionType) and kind.__reduce__ is BaseException.__reduce__:
        return _without_constructor, (kind, error.args, vars(error))
    return _itself, (error,)


def _type_and_text(error: Exception) -> Any:
    return _without_constructor, (type(error), (str(error),), {})


def _itself(error: Exception) -> Exception:
    return error


def _without_constructor(
    kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]
) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    str(error)  # One whose text needs an attribute that is missing would be of no use.
    return error
