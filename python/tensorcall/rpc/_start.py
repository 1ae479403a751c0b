"""Turns the arguments of torch's `init_rpc` into the options of the library."""

import ipaddress
import operator
import os
from urllib.parse import parse_qsl, urlsplit

import torch
import torch.distributed as dist

from tensorcall import _replacement
from tensorcall._core import native
from tensorcall._typed import functions
from tensorcall.rpc import _agent, _exports
from tensorcall.rpc._agent import PeerLoss, WorkerInfo
from tensorcall.rpc.backend_registry import BackendType
from tensorcall.rpc.options import RpcBackendOptions, TensorPipeRpcBackendOptions


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Joins the group under `name`, and returns once all its members have.

    A rank or world size that is left out is the launcher's. With no world size from either, the
    group is dynamic: members join and leave at any time.

    >>> rpc.init_rpc("worker0", rank=0, world_size=2)  # They meet at MASTER_ADDR and MASTER_PORT.
    """
    if not isinstance(name, str):
        raise TypeError(f"a worker's name must be a str, not a {type(name).__name__}")
    if not isinstance(backend, BackendType | None):
        raise TypeError(f"backend must be a member of BackendType, not {backend!r}")
    options = TensorPipeRpcBackendOptions() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, TensorPipeRpcBackendOptions):
        raise TypeError(
            "rpc_backend_options must be a TensorPipeRpcBackendOptions, not a "
            + type(options).__name__
        )

    address, _, query = options.init_method.strip().partition("?")
    in_query = dict(parse_qsl(query))
    own_rank = _given(rank, in_query.get("rank"))
    size = _given(world_size or None, in_query.get("world_size"))
    host, port = _host_and_port(address)
    is_sized = world_size or size or (_is_env(address) and native.launcher_world_size())
    on_join, on_loss = options.on_join, options.on_loss

    def report_join(name: str, rank: int) -> None:
        if on_join is not None:
            on_join(WorkerInfo(name, rank))

    def report_loss(name: str, rank: int, cause: str, graceful: bool) -> None:
        if on_loss is not None:
            on_loss(PeerLoss(WorkerInfo(name, rank), cause, graceful))

    follow_modes = options.follow_modes
    settings: dict[str, object] = {
        "rank": own_rank,
        "world_size": size,
        "dynamic": not is_sized if options.dynamic is None else bool(options.dynamic),
        "init_method": f"store://{host}:{port}" if _process_group_serves(port) else address,
        "same_host_shortcuts": False if _asks_for_sockets(options) else None,
        "network_interface": _torchs_interface(host),
        "token": options.token,
        "trace": None if options.trace is None else os.fspath(options.trace),
        "num_worker_threads": operator.index(options.num_worker_threads),
        "rpc_timeout": float(options.rpc_timeout),
        "startup_timeout": float(options.startup_timeout),
        "heartbeat_timeout": options.heartbeat_timeout,
        "follow_modes": not _replacement.is_replaced() if follow_modes is None else follow_modes,
        "devices": [str(device) for device in options.devices],
        "device_maps": [
            (peer, str(here), str(there))
            for peer, pairs in options.device_maps.items()
            for here, there in pairs.items()
        ],
        "on_join": on_join and report_join,
        "on_loss": on_loss and report_loss,
        "exports": _exports.all_exports(),
    }
    functions.forget_listings()
    _agent.start(name, options, settings)


def _given(argument: int | None, in_query: str | None) -> int | None:
    if argument is not None and argument != -1:
        return operator.index(argument)
    return None if in_query is None else int(in_query)


def _is_env(address: str) -> bool:
    return address.lower() == "env://"


def _host_and_port(address: str) -> tuple[str, str]:
    """Both are empty for a file. The library says what is wrong with a bad address."""
    if _is_env(address):
        return os.getenv("MASTER_ADDR", "").strip(), os.getenv("MASTER_PORT", "").strip()
    parts = urlsplit(address)
    host, _, port = parts.netloc.rpartition(":")
    return (host, port) if parts.scheme == "tcp" else ("", "")


def _process_group_serves(port: str) -> bool:
    """Returns whether `init_process_group` has taken the port, so that its store must be shared."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    c10d = torch._C._distributed_c10d
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, c10d.PrefixStore):
        store = store.underlying_store
    return isinstance(store, c10d.TCPStore) and str(store.port) == port


def _asks_for_sockets(options: TensorPipeRpcBackendOptions) -> bool:
    transports, channels = options._transports, options._channels
    if transports is None or channels is None:
        return False
    return {"shm", "cma"}.isdisjoint(name.strip().lower() for name in (*transports, *channels))


def _torchs_interface(host: str) -> str | None:
    """Returns TP_SOCKET_IFNAME, unless ours are set or the job cannot leave this host anyway."""
    if os.getenv("TENSORCALL_INTERFACE") or os.getenv("TENSORCALL_ADDRESS"):
        return None
    try:
        is_loopback = ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        is_loopback = host.lower() == "localhost"
    return None if is_loopback else os.getenv("TP_SOCKET_IFNAME", "").strip() or None
