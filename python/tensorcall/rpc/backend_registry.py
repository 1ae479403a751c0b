"""torch's way of naming a backend. There is one, and none can be added."""

import enum
from typing import Any, NoReturn

from tensorcall._errors import UsageError
from tensorcall.rpc import constants
from tensorcall.rpc.options import TensorPipeRpcBackendOptions

__all__ = ["BackendType", "backend_registered", "construct_rpc_backend_options", "register_backend"]


class BackendType(enum.Enum):
    TENSORPIPE = enum.auto()


def backend_registered(backend_name: str) -> bool:
    return backend_name in BackendType.__members__


def construct_rpc_backend_options(
    backend: BackendType,
    rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
    init_method: str = constants.DEFAULT_INIT_METHOD,
    **kwargs: Any,
) -> TensorPipeRpcBackendOptions:
    return TensorPipeRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **kwargs)


def register_backend(backend_name: str, *handlers: Any, **named_handlers: Any) -> NoReturn:
    raise UsageError(f"cannot add the backend {backend_name}: an agent of torch's cannot run here")
