"""This process's worker: who is in its group, and how it stops."""

import atexit
import dataclasses
import os

from tensorcall._core import native
from tensorcall._errors import UsageError
from tensorcall.rpc import constants
from tensorcall.rpc.options import TensorPipeRpcBackendOptions


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    """A member of the group. Its id is its rank."""

    name: str
    id: int


@dataclasses.dataclass(frozen=True)
class PeerLoss:
    """The end of a member, as `on_loss` gets it. It is graceful if the member has left."""

    worker: WorkerInfo
    cause: str
    graceful: bool


class TensorPipeAgent:
    """The running worker, as libraries written for torch ask for it."""

    def __init__(self, options: TensorPipeRpcBackendOptions) -> None:
        self.options = options
        # Peers may call as soon as the group has met, which is before this is set.
        self._worker: native.Worker | None = None

    def get_worker_info(self, worker: str | int | None = None) -> WorkerInfo:
        return get_worker_info(worker)

    def get_worker_infos(self) -> list[WorkerInfo]:
        return get_workers()


RpcAgent = TensorPipeAgent

_current: TensorPipeAgent | None = None


def start(name: str, options: TensorPipeRpcBackendOptions, settings: dict[str, object]) -> None:
    global _current
    if _current is not None:
        raise UsageError("RPC is already initialized in this process; call shutdown first")
    _current = agent = TensorPipeAgent(options)
    try:
        agent._worker = native.Worker(name, settings)
    except BaseException:
        _current = None
        raise


def shutdown(graceful: bool = True, timeout: float = constants.DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    """Stops this worker, after which the process can call `init_rpc` again.

    A graceful stop serves on until every worker has asked to stop and no call remains anywhere. If
    that times out, or a worker was lost, it still stops, and raises. A member of a dynamic group
    only finishes the calls to and from it. Any other stop waits for no peer.
    """
    global _current
    worker = _get_current_rpc_agent()._worker
    if native.is_serving():
        raise UsageError("a handler or callback cannot stop its own worker, which waits for it")
    if worker is None:
        raise UsageError("this worker cannot stop while another thread is in init_rpc")
    try:
        if graceful:
            worker.shutdown(timeout)
    finally:
        try:
            worker.stop()
        finally:
            _current = None


def get_worker_info(worker_name: str | int | None = None) -> WorkerInfo:
    """Returns the worker that has this name or rank, or else this one.

    >>> rpc.get_worker_info("worker1")
    WorkerInfo(name='worker1', id=1)
    """
    return WorkerInfo(*native.worker_info(worker_name))


def get_workers() -> list[WorkerInfo]:
    """Returns every member of a fixed group, or the live ones of a dynamic group, by rank."""
    return [WorkerInfo(*worker) for worker in native.workers()]


def get_rpc_timeout() -> float:
    """Returns the timeout, in seconds, of a call that has none of its own."""
    return native.get_rpc_timeout()


def stats() -> dict[str, int]:
    """Returns this worker's counters. `tensorcall-status` shows more, for a whole job.

    >>> rpc.stats()["owned_rrefs"]
    0
    """
    return native.stats()


def _set_rpc_timeout(timeout: float) -> None:
    native.set_rpc_timeout(timeout)


def _is_current_rpc_agent_set() -> bool:
    return _current is not None


def _get_current_rpc_agent() -> TensorPipeAgent:
    if _current is None:
        raise UsageError("RPC has not been initialized in this process: call init_rpc first")
    return _current


def _get_debug_info() -> dict[str, str]:
    return {name: str(count) for name, count in stats().items()}


def _rref_context_get_debug_info() -> dict[str, str]:
    return {"num_owner_rrefs": str(stats()["owned_rrefs"])}


@atexit.register
def _stop_at_exit() -> None:
    # Waiting for the peers could take for ever, and they see this worker as lost at once.
    if _current is not None and _current._worker is not None:
        shutdown(graceful=False)


def _forget_parents_worker() -> None:
    global _current
    _current = None


os.register_at_fork(after_in_child=_forget_parents_worker)
