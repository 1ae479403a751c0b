"""Names by which workers find references, queues and each other."""

import typing
from typing import Any

from tensorcall._core import native
from tensorcall._errors import ProtocolError
from tensorcall._typed import annotations, parsing
from tensorcall.rpc._agent import WorkerInfo
from tensorcall.rpc._queue import Queue, QueueType
from tensorcall.rpc._rref import RefType, RRef
from tensorcall.rpc.constants import UNSET_RPC_TIMEOUT


def publish(name: str, handle: RRef[Any] | Queue[Any]) -> None:
    """Lets every member find an RRef or a Queue by name, until `unpublish` or this worker's end.

    A name that is taken is a UsageError.

    >>> rpc.publish("rollouts", rpc.Queue(64))
    """
    if not isinstance(handle, RRef | Queue):
        raise TypeError(f"only an RRef or a Queue can be published, not a {type(handle).__name__}")
    native.publish(name, handle._own_wire_name(), handle._reference)


def unpublish(name: str) -> None:
    """Takes back a name of this worker's. Those who have looked it up keep what they got."""
    native.unpublish(name)


def lookup(name: str, expected: Any = None, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
    """Waits until a member has published the name, and returns its RRef or Queue.

    `expected` is `RRef`, `Queue` or a type such as `Queue[Rollout]`, whose items then arrive as
    that class. Finding another type is a ProtocolError.

    >>> rollouts = rpc.lookup("rollouts", rpc.Queue)
    """
    if expected is not None and (typing.get_origin(expected) or expected) not in (RRef, Queue):
        raise TypeError(
            f"expected must be RRef, Queue or a type such as Queue[int], not {expected!r}"
        )
    is_whole = typing.get_origin(expected) is Queue
    wanted = annotations.type_of(expected) if is_whole else None
    published, reference = native.lookup(name, wanted.name if wanted else None, timeout)
    handle = typing.cast(RefType | QueueType, wanted or parsing.parse(published)).adopt(reference)
    if expected is not None and not isinstance(
        handle, kind := typing.get_origin(expected) or expected
    ):
        raise ProtocolError(f"{name!r} was published as {published}, which is no {kind.__name__}")
    return handle


def wait_for_worker(name: str, timeout: float = UNSET_RPC_TIMEOUT) -> WorkerInfo:
    """Waits until a live member of a dynamic group has that name."""
    return WorkerInfo(*native.wait_for_worker(name, timeout))
