"""How calls are pickled, under the names by which programs written for torch change it."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorcall import _pickling

__all__ = ["PythonUDF", "RPCExecMode", "deserialize", "serialize"]

# The extension knows the kinds of call by these numbers.
SYNC, ASYNC, REMOTE, STREAM = range(4)

serialize = _pickling.dumps
deserialize = _pickling.loads


class RPCExecMode(enum.Enum):
    SYNC = "sync"
    ASYNC = "async"
    REMOTE = "remote"


class PythonUDF(NamedTuple):
    """A call. A plain tuple of the three is what travels."""

    func: Callable[..., Any]
    args: Any
    kwargs: Any


class _InternalRPCPickler:
    serialize = staticmethod(serialize)
    deserialize = staticmethod(deserialize)

    def _register_reducer(self, obj_class: type, reducer: Callable[[Any], Any]) -> None:
        """Says how objects of exactly this class are sent, as `copyreg.pickle` would."""
        _pickling.reducers.setdefault(obj_class, reducer)


_internal_rpc_pickler = _InternalRPCPickler()


def _build_rpc_profiling_key(mode: RPCExecMode, function: str, caller: str, callee: str) -> str:
    """Returns a name for a `torch.profiler.record_function` around a call."""
    return f"rpc_{mode.value}#{function}({caller} -> {callee})"
