"""The one asyncio loop on which a process runs its `async def` handlers."""

import asyncio
import os
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from tensorcall._core import native

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
# A loop holds its tasks only weakly.
_tasks: set[asyncio.Task[Any]] = set()


def start(
    coroutine: Coroutine[Any, Any, Any], finish: Callable[[Callable[[], Any]], None]
) -> Callable[[], Any]:
    """Runs a handler in this thread's scope, and returns a function that cancels it.

    `finish` gets a function that gives the handler's result.
    """
    loop = running_loop()
    started: list[asyncio.Task[None]] = []

    async def serve() -> None:
        try:
            result = await coroutine
        except BaseException as error:  # noqa: BLE001
            # A SystemExit that left the task would stop the loop, and every other handler with it.
            failed = loop.create_future()
            failed.set_exception(error)
            finish(failed.result)
        else:
            finish(lambda: result)

    def create_task(_: None) -> None:
        task = loop.create_task(serve())
        started.append(task)
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)

    loop.call_soon_threadsafe(native.Scope().run, create_task, None)
    # It waits for one more round, since a task that is cancelled before its first step never runs.
    return lambda: loop.call_soon_threadsafe(loop.call_soon, lambda: started[0].cancel())


def running_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            _loop.set_task_factory(_task_in_scope)
            threading.Thread(target=_loop.run_forever, name="tensorcall-async", daemon=True).start()
        return _loop


@types.coroutine
def _steps_in(scope: native.Scope, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
    resume: Callable[[Any], Any] = coroutine.send
    argument: Any = None
    while True:
        try:
            awaited = scope.run(resume, argument)
        except StopIteration as stop:
            return stop.value
        try:
            resume, argument = coroutine.send, (yield awaited)
        except BaseException as error:  # noqa: BLE001
            resume, argument = coroutine.throw, error


def _task_in_scope(
    loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
) -> asyncio.Task[Any]:
    """Gives each task the scope of its maker, so that `gather` stays in the autograd context."""
    scope = native.Scope()

    async def run() -> Any:
        return await _steps_in(scope, coroutine)

    return asyncio.Task(run(), loop=loop, **options)


def _forget_parents_loop() -> None:
    global _lock, _loop
    _lock, _loop = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_parents_loop)
