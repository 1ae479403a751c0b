"""How a worker starts."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from tensorcall.rpc import constants

if TYPE_CHECKING:
    from tensorcall.rpc._agent import PeerLoss, WorkerInfo

__all__ = ["RpcBackendOptions", "TensorPipeRpcBackendOptions"]

DeviceType = int | str | torch.device


class RpcBackendOptions:
    """The timeout of a call that has none of its own, and where the workers meet."""

    def __init__(
        self,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
    ) -> None:
        if not isinstance(rpc_timeout, numbers.Real):
            raise TypeError(
                f"rpc_timeout is a number of seconds, not a {type(rpc_timeout).__name__}"
            )
        self.rpc_timeout: float = rpc_timeout
        self.init_method: str = init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """The options of `init_rpc`: torch's, and from `startup_timeout` on those that it lacks.

    >>> options = rpc.TensorPipeRpcBackendOptions(rpc_timeout=10, on_loss=print)
    >>> options.set_device_map("worker1", {0: 1})
    >>> rpc.init_rpc("worker0", rank=0, world_size=2, rpc_backend_options=options)

    Times are in seconds, and 0 is unlimited. Where None is the default, an environment variable
    decides, as for a C++ worker.

    Args:
        num_worker_threads: How many handlers run at once. One that waits for a call does not count.
        rpc_timeout: The timeout of a call that has none of its own.
        init_method: "env://", "tcp://host:port" or "file:///path".
        device_maps: For each peer, which of its devices stands for each of this worker's.
        devices: The accelerators that this worker may use. By default it is any that a map names.
        startup_timeout: How long to wait for the other workers.
        heartbeat_timeout: How long a peer may be silent before it is lost (10).
        token: The secret that a job on several hosts needs.
        trace: A folder in which to record a trace.
        dynamic: Whether members join and leave. By default they do if no world size is known.
        follow_modes: Whether grad mode, inference mode and autocast follow this worker's calls into
            their handlers. By default they do, unless `replace_torch_rpc` has been called.
        on_join: In a dynamic group, is called on the pool for each other member.
        on_loss: Is called on the pool for each member that dies, or leaves a dynamic group.
    """

    def __init__(
        self,
        *,
        num_worker_threads: int = constants.DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        device_maps: Mapping[str, Mapping[Any, DeviceType]] | None = None,
        devices: Iterable[DeviceType] | None = None,
        _transports: list[str] | None = None,
        _channels: list[str] | None = None,
        startup_timeout: float = constants.DEFAULT_STARTUP_TIMEOUT,
        heartbeat_timeout: float | None = None,
        token: str | None = None,
        trace: str | None = None,
        dynamic: bool | None = None,
        follow_modes: bool | None = None,
        on_join: "Callable[[WorkerInfo], object] | None" = None,
        on_loss: "Callable[[PeerLoss], object] | None" = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        self.num_worker_threads = num_worker_threads
        self.device_maps: dict[str, dict[torch.device, torch.device]] = {}
        for peer, device_map in (device_maps or {}).items():
            self.set_device_map(peer, device_map)
        self.set_devices(devices or ())
        self._transports = _transports
        self._channels = _channels
        self.startup_timeout = startup_timeout
        self.heartbeat_timeout = heartbeat_timeout
        self.token = token
        self.trace = trace
        self.dynamic = dynamic
        self.follow_modes = follow_modes
        self.on_join = on_join
        self.on_loss = on_loss

    def set_device_map(self, to: str, device_map: Mapping[Any, DeviceType]) -> None:
        """Adds to the map that says where the tensors of this worker's calls to a peer go.

        Results go the other way, so the map must be one-to-one.
        """
        pairs = dict(self.device_maps.get(to, {}))
        for here, there in ((_device(k), _device(v)) for k, v in device_map.items()):
            if pairs.setdefault(here, there) != there or list(pairs.values()).count(there) > 1:
                raise ValueError(f"the device map for {to} is not 1-to-1 with {here} to {there}")
        self.device_maps[to] = pairs

    def set_devices(self, devices: Iterable[DeviceType]) -> None:
        self.devices = [_device(device) for device in devices]


def _device(device: DeviceType) -> torch.device:
    if isinstance(device, int):
        return torch.device("cuda", device)
    return torch.device(device.strip().lower() if isinstance(device, str) else device)
