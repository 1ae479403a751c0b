"""The call that the running handler, or a callback of it, serves."""

from tensorcall._core import native
from tensorcall._errors import CancelledError

__all__ = ["cancelled", "raise_if_cancelled", "time_left"]


def cancelled() -> bool:
    """Returns whether nobody waits for the result any more, and False outside a handler.

    That is so once the caller has cancelled or been lost, the deadline has passed, or this worker
    is stopping at once.
    """
    return native.is_cancelled()


def raise_if_cancelled() -> None:
    """Raises a CancelledError if `cancelled()`."""
    if cancelled():
        raise CancelledError("the call was cancelled, or its deadline has passed")


def time_left() -> float | None:
    """Returns the seconds until the call's deadline, or None if it has none."""
    return native.time_left()
