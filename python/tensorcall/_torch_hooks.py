"""The three places where torch's own code has to know of tensorcall.

Each wrapper does just what torch does unless it meets one of our futures or a pass of a context.
"""

import functools
from typing import Any

import torch

from tensorcall import _data_parallel, _futures
from tensorcall._core import native


def install() -> None:
    _wrap_collect_all()
    _wrap_backward()
    _data_parallel.install()


def _wrap_collect_all() -> None:
    """In torch's `wait_all`, Ctrl-C goes unheard and a handler keeps its place in the pool."""
    collect_all = torch._C._collect_all

    @functools.wraps(collect_all)
    def collect_ours(futures: Any) -> Any:
        is_list = isinstance(futures, (list, tuple)) and futures
        if is_list and all(type(future) is _futures.Future for future in futures):
            return _futures.collect_all(futures)
        return collect_all(futures)

    torch._C._collect_all = collect_ours


def _wrap_backward() -> None:
    """Reentrant checkpointing calls `backward()` in a node, and Python's would fill `.grad`."""
    run_backward = vars(torch.autograd)["_engine_run_backward"]

    @functools.wraps(run_backward)
    def run_in_context(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad") and native.is_running_node():
            return native.nested_backward(*args)
        return run_backward(*args, **kwargs)

    vars(torch.autograd)["_engine_run_backward"] = run_in_context
