"""Makes torch's DistributedDataParallel average the gradients of a context.

Its reducer reads and writes each parameter's `.grad`, which a context's pass leaves alone. So for
the length of a pass the context's gradients stand in `.grad`, and at its end they are moved back.
"""

import functools
import gc
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from tensorcall._core import native


def install() -> None:
    for name in ("__init__", "__setstate__"):
        setattr(DistributedDataParallel, name, _and_attach(getattr(DistributedDataParallel, name)))
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for made in gc.get_objects():
            if issubclass(type(made), DistributedDataParallel):
                _attach(made)


def _and_attach(method: Any) -> Any:
    @functools.wraps(method)
    def wrapper(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        _attach(self)

    return wrapper


def _attach(model: DistributedDataParallel) -> None:
    parameters = [p for p in getattr(model, "_module_parameters", ()) if p.requires_grad]
    exchange = _Exchange(parameters)
    # The reducer keeps these nodes alive, and its own hooks on them come before ours.
    for parameter in parameters:
        with torch.enable_grad():
            accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
        accumulator.register_prehook(functools.partial(exchange.before_accumulating, parameter))
        accumulator.register_hook(exchange.after_reducer)


class _Exchange:
    """Like the reducer itself, it serves one pass at a time."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters
        self._context: int | None = None
        self._own_gradients: list[torch.Tensor | None] = []
        self._endings_queued = 0

    def before_accumulating(
        self, parameter: torch.Tensor, gradients: tuple[torch.Tensor | None]
    ) -> None:
        context = native.current_context() if native.is_running_node() else None
        if context != self._context:
            self._restore()  # The last pass has failed before its end.
            if context is not None:
                self._begin(context)
        if context is None or (gradient := gradients[0]) is None:
            return
        # The reducer changes `.grad` in place, and others may hold the tensors that come here.
        if parameter.grad is not None:
            parameter.grad = parameter.grad + gradient
        elif gradient.is_sparse:
            parameter.grad = gradient.clone()
        else:
            parameter.grad = torch.empty_like(parameter).copy_(gradient)

    def after_reducer(self, *_: object) -> None:
        if self._context is not None:
            # The reducer queues its own ending from one of its hooks, so only our last is after it.
            self._endings_queued += 1
            ending = functools.partial(self._end, self._endings_queued)
            torch.autograd.Variable._execution_engine.queue_callback(ending)

    def _begin(self, context: int) -> None:
        so_far = native.gradients(context)
        self._own_gradients = [parameter.grad for parameter in self._parameters]
        self._context = context
        for parameter in self._parameters:
            parameter.grad = so_far[parameter].clone() if parameter in so_far else None

    def _end(self, number: int) -> None:
        if number == self._endings_queued and self._context is not None:
            try:
                for parameter in self._parameters:
                    # With `gradient_as_bucket_view`, the next pass writes to the same memory.
                    gradient = None if parameter.grad is None else parameter.grad.clone()
                    native.replace_gradient(self._context, parameter, gradient)
            finally:
                self._restore()

    def _restore(self) -> None:
        for parameter, gradient in zip(self._parameters, self._own_gradients, strict=False):
            parameter.grad = gradient
        self._context, self._own_gradients = None, []
