"""An optimizer over parameters that live on any workers."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tensorcall import _cpp_shard, rpc
from tensorcall._core import native
from tensorcall._errors import UsageError

__all__ = ["DistributedOptimizer"]


class DistributedOptimizer:
    """Runs an `optimizer_class(parameters, *args, **kwargs)` on each owner of the parameters.

    >>> optimizer = DistributedOptimizer(torch.optim.Adam, net.remote_parameters(), lr=0.01)
    >>> with autograd.context() as context_id:
    ...     autograd.backward(context_id, [net.forward(x).sum()])
    ...     optimizer.step(context_id)

    An owner in C++ runs libtorch's SGD, Adam, AdamW, Adagrad or RMSprop in place of torch's.

    If owners fail, a method raises the first one's error once all have answered.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params_rref: Iterable[rpc.RRef[Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        by_owner: dict[rpc.WorkerInfo, list[rpc.RRef[Any]]] = {}
        for parameter in params_rref:
            if not isinstance(parameter, rpc.RRef):
                raise TypeError(
                    f"a DistributedOptimizer takes RRefs, not a {type(parameter).__name__}; "
                    "rpc.RRef(parameter) makes one for a parameter of this worker"
                )
            by_owner.setdefault(parameter.owner(), []).append(parameter)
        self.remote_optimizers: list[rpc.RRef[Any]] = _results(
            _cpp_shard.start(owner, optimizer_class, parameters, args, kwargs)
            if _cpp_shard.is_needed_for(parameters)
            else rpc.rpc_async(owner, _make_shard, args=(optimizer_class, parameters, args, kwargs))
            for owner, parameters in by_owner.items()
        )
        self._shards = [
            shard.rpc_async()
            if shard._cpp_class is None
            else _cpp_shard.Methods(shard, optimizer_class.__name__)
            for shard in self.remote_optimizers
        ]
        self._steps = 0
        self._rate: float | None = None
        self._schedule: Callable[[int], float] | None = None
        self._max_norm: float | None = None

    def step(self, context_id: int) -> None:
        """Updates each parameter that has a gradient in the context. No `.grad` changes."""
        scale = 1.0
        if self._max_norm is not None:
            norm = self.gradient_norm(context_id)
            if not math.isfinite(norm):
                raise UsageError(f"the gradients' norm is {norm}, so they cannot be clipped")
            scale = self._max_norm / max(norm, self._max_norm)
        rate = self._rate if self._schedule is None else self._schedule(self._steps)
        self._ask_in(context_id, "step", scale, rate)
        self._steps += 1

    def steps(self) -> int:
        """Returns how many steps have been taken, counting those of a loaded state."""
        return self._steps

    def set_learning_rate(self, rate: float) -> None:
        """Replaces the learning rate, and any schedule."""
        self._rate, self._schedule = rate, None

    def set_schedule(self, schedule: Callable[[int], float]) -> None:
        """From now on each step's learning rate is `schedule(steps())`."""
        self._schedule = schedule

    def set_max_gradient_norm(self, max_norm: float | None) -> None:
        """From now on a step scales its gradients down until their norm is at most this.

        If that norm is not finite, the step raises and changes nothing. None turns clipping off.
        """
        if max_norm is not None and not 0 < max_norm < math.inf:
            raise ValueError(f"max_norm must be a finite number above 0, not {max_norm}")
        self._max_norm = max_norm

    def gradient_norm(self, context_id: int) -> float:
        """Returns the 2-norm of all the parameters' gradients in the context, as one vector."""
        return math.hypot(*self._ask_in(context_id, "gradient_norm"))

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of each owner's optimizer state, and `steps()`. It has no weights."""
        shards = _results(shard.state_dict() for shard in self._shards)
        return {"steps": self._steps, "rate": self._rate, "kinds": self._kinds(), "owners": shards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned. The parameters must be spread in the same way."""
        self._check_fit(state)
        pairs = zip(self._shards, state["owners"], strict=True)
        _results(shard.load_state_dict(part) for shard, part in pairs)
        self._steps, self._rate = state["steps"], state["rate"]

    def _kinds(self) -> list[Any]:
        return _results(shard.kind() for shard in self._shards)

    def _check_fit(self, state: dict[str, Any]) -> None:
        if state.get("kinds") != self._kinds():
            raise UsageError("the optimizer's state is for another class, other shapes or owners")

    def _ask_in(self, context_id: int, method: str, *args: Any) -> list[Any]:
        # A call in the context makes it known to an owner that the forward pass never reached.
        with contextlib.closing(native.InContext(context_id)):
            return _results(getattr(shard, method)(context_id, *args) for shard in self._shards)


def _results(futures: Iterable[rpc.Future[Any]]) -> list[Any]:
    started = list(futures)
    for future in started:
        with contextlib.suppress(Exception):
            future.wait()
    return [future.wait() for future in started]


def _make_shard(
    optimizer_class: Callable[..., torch.optim.Optimizer],
    parameters: list[rpc.RRef[Any]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> "rpc.RRef[_Shard]":
    local = [parameter.local_value() for parameter in parameters]
    return rpc.RRef(_Shard(local, optimizer_class(local, *args, **kwargs)))


class _Shard:
    """One owner's part of a DistributedOptimizer."""

    # A step borrows `.grad`, and several optimizers may share a parameter.
    _lock = threading.Lock()

    def __init__(self, parameters: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> None:
        self._parameters = parameters
        self._optimizer = optimizer

    def gradient_norm(self, context_id: int) -> float:
        gradients = native.gradients(context_id)
        own = (gradients[p] for p in dict.fromkeys(self._parameters) if p in gradients)
        values = (g.coalesce().values() if g.is_sparse else g for g in own)
        return math.hypot(*(float(torch.linalg.vector_norm(v)) for v in values))

    def step(self, context_id: int, scale: float, rate: float | None) -> None:
        gradients = native.gradients(context_id)
        with self._lock, self._borrowing_grad():
            for parameter in self._parameters:
                # The product is a copy too, which an optimizer may change in place.
                parameter.grad = gradients[parameter] * scale if parameter in gradients else None
            if rate is not None:
                for group in self._optimizer.param_groups:
                    group["lr"] = rate
            self._optimizer.step()

    def kind(self) -> tuple[str, list[list[int]]]:
        return type(self._optimizer).__name__, [list(p.shape) for p in self._parameters]

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            state = self._optimizer.state_dict()
            copies = tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), state)
            return copies  # type: ignore[no-any-return]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            self._optimizer.load_state_dict(state)

    @contextlib.contextmanager
    def _borrowing_grad(self) -> Iterator[None]:
        before = [parameter.grad for parameter in self._parameters]
        try:
            yield
        finally:
            for parameter, gradient in zip(self._parameters, before, strict=True):
                parameter.grad = gradient
