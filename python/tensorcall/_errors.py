"""The errors of the library itself. What a handler raises arrives as its own type instead."""

import builtins


class Error(RuntimeError):
    """The base of every error that tensorcall raises. torch's are RuntimeErrors too."""

    worker: str = ""
    """The worker that the error is about, or an empty string."""
    may_have_been_stored: bool = False
    """For a push that failed, whether its item may be in the queue all the same."""


class RemoteError(Error):
    """Work on a worker has failed, and there is no exception that could travel."""


class TimeoutError(Error, builtins.TimeoutError):
    """The deadline passed. The work may or may not have run."""


class PeerLostError(Error):
    """The worker died, left or cannot be reached."""


class CancelledError(Error):
    """The work was given up, by `Future.cancel` or because a worker stopped."""


class OverloadedError(Error):
    """The worker has no room for the work, which did not run."""


class ProtocolError(Error):
    """The two sides disagree, as when a Python function is sent to a C++ worker."""


class QueueClosedError(Error):
    """The queue takes no more items, or has no more to give."""


class CheckpointError(Error):
    """A checkpoint cannot be written or read, or does not fit. Nothing has changed."""


class UsageError(Error):
    """The program asked for something that cannot be done."""
