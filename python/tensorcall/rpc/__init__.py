"""Remote calls and references, as in `torch.distributed.rpc`.

>>> rpc.init_rpc("worker0", rank=0, world_size=2)
>>> counter = rpc.remote("worker1", collections.Counter, args=("abca",))
>>> counter.rpc_sync().most_common(1)
[('a', 2)]
>>> rpc.shutdown()
"""

from tensorcall import _serving, _torch_hooks
from tensorcall._futures import Future, wait_any
from tensorcall.rpc import api, backend_registry, constants, functions, internal, options
from tensorcall.rpc._agent import (
    PeerLoss,
    RpcAgent,
    TensorPipeAgent,
    WorkerInfo,
    _get_current_rpc_agent,
    _get_debug_info,
    _is_current_rpc_agent_set,
    _rref_context_get_debug_info,
    _set_rpc_timeout,
    get_rpc_timeout,
    get_worker_info,
    get_workers,
    shutdown,
    stats,
)
from tensorcall.rpc._exports import export
from tensorcall.rpc._names import lookup, publish, unpublish, wait_for_worker
from tensorcall.rpc._queue import Queue
from tensorcall.rpc._rref import PyRRef, RRef
from tensorcall.rpc._start import init_rpc
from tensorcall.rpc._stream import Stream
from tensorcall.rpc.api import (
    AllGatherStates,
    barrier,
    broadcast,
    list_functions,
    remote,
    rpc_async,
    rpc_stream,
    rpc_sync,
)
from tensorcall.rpc.backend_registry import BackendType
from tensorcall.rpc.functions import Batcher
from tensorcall.rpc.options import RpcBackendOptions, TensorPipeRpcBackendOptions

__all__ = [
    "AllGatherStates",
    "BackendType",
    "Batcher",
    "Future",
    "PeerLoss",
    "PyRRef",
    "Queue",
    "RRef",
    "RpcAgent",
    "RpcBackendOptions",
    "Stream",
    "TensorPipeAgent",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_get_debug_info",
    "_is_current_rpc_agent_set",
    "_rref_context_get_debug_info",
    "_set_rpc_timeout",
    "api",
    "backend_registry",
    "barrier",
    "broadcast",
    "constants",
    "export",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "get_workers",
    "init_rpc",
    "internal",
    "is_available",
    "list_functions",
    "lookup",
    "options",
    "publish",
    "remote",
    "rpc_async",
    "rpc_stream",
    "rpc_sync",
    "shutdown",
    "stats",
    "unpublish",
    "wait_any",
    "wait_for_worker",
]


def is_available() -> bool:
    return True


_serving.install()
_torch_hooks.install()
