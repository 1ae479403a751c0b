"""Remote calls and references, as in `torch.distributed.rpc`.

>>> rpc.init_rpc("worker0", rank=0, world_size=2)
>>> counter = rpc.remote("worker1", collections.Counter, args=("abca",))
>>> counter.rpc_sync().most_common(1)
[('a', 2)]
>>> rpc.shutdown()
"""

from tensorcall import _serving, _torch_hooks
from tensorcall._futures import Future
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
from tensorcall.rpc._rref import PyRRef, RRef
from tensorcall.rpc._start import init_rpc
from tensorcall.rpc.api import AllGatherStates, remote, rpc_async, rpc_sync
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
    "RRef",
    "RpcAgent",
    "RpcBackendOptions",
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
    "constants",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "get_workers",
    "init_rpc",
    "internal",
    "is_available",
    "options",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
    "stats",
]


def is_available() -> bool:
    return True


_serving.install()
_torch_hooks.install()
