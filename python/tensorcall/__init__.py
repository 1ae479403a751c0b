"""Remote calls, remote references and distributed autograd for PyTorch.

>>> from tensorcall import rpc
>>> rpc.init_rpc("worker0", rank=0, world_size=2)
>>> rpc.rpc_sync("worker1", torch.add, args=(torch.ones(2), 1))
tensor([2., 2.])

A program that was written for `torch.distributed.rpc` needs only `replace_torch_rpc()`.
"""

# Nothing here imports torch, so that `python -m tensorcall` leaves that to the script.

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tensorcall._build import VERSION as __version__
from tensorcall._errors import (
    CancelledError,
    CheckpointError,
    Error,
    OverloadedError,
    PeerLostError,
    ProtocolError,
    QueueClosedError,
    RemoteError,
    TimeoutError,
    UsageError,
)
from tensorcall._replacement import replace_torch_rpc
from tensorcall._torch_version import check_torch_version

if TYPE_CHECKING:
    from tensorcall import autograd, checkpoint, nn, optim, pipeline, rpc, this_call

__all__ = [
    "CancelledError",
    "CheckpointError",
    "Error",
    "OverloadedError",
    "PeerLostError",
    "ProtocolError",
    "QueueClosedError",
    "RemoteError",
    "TimeoutError",
    "UsageError",
    "__version__",
    "autograd",
    "checkpoint",
    "nn",
    "optim",
    "pipeline",
    "replace_torch_rpc",
    "rpc",
    "this_call",
]

check_torch_version()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(f"module 'tensorcall' has no attribute {name!r}")
        return importlib.import_module(f"tensorcall.{name}")
