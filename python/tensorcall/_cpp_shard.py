"""A C++ worker's part of a DistributedOptimizer, which runs one of libtorch's optimizers."""

import math
from types import SimpleNamespace
from typing import Any

import torch

from tensorcall import rpc
from tensorcall._errors import UsageError
from tensorcall._typed import functions

# The options that libtorch has, in the order in which the worker takes them.
_OPTIONS: dict[Any, tuple[str, ...]] = {
    torch.optim.Adagrad: ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"),
    torch.optim.Adam: ("lr", "betas", "eps", "weight_decay", "amsgrad"),
    torch.optim.AdamW: ("lr", "betas", "eps", "weight_decay", "amsgrad"),
    torch.optim.RMSprop: ("lr", "alpha", "eps", "weight_decay", "momentum", "centered"),
    torch.optim.SGD: ("lr", "momentum", "dampening", "weight_decay", "nesterov"),
}
# These choose only how the same step is computed.
_WAYS = ("foreach", "fused")


def is_needed_for(parameters: list[rpc.RRef[Any]]) -> bool:
    """The parameters have one owner."""
    first = parameters[0]
    return first._cpp_class is not None and not functions.listing_of(first.owner_name()).is_python


def start(
    owner: rpc.WorkerInfo,
    optimizer_class: Any,
    parameters: list[rpc.RRef[Any]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> rpc.Future[rpc.RRef[Any]]:
    if optimizer_class not in _OPTIONS:
        known = ", ".join(kind.__name__ for kind in _OPTIONS)
        raise UsageError(f"{owner.name} is a C++ worker, whose optimizers are {known}")
    name, fields = optimizer_class.__name__, _OPTIONS[optimizer_class]
    given = optimizer_class([torch.zeros(1)], *args, **kwargs).defaults
    for option, usual in optimizer_class([torch.zeros(1)]).defaults.items():
        if option not in (*fields, *_WAYS) and given[option] != usual:
            raise UsageError(f"{owner.name} is a C++ worker, whose {name} has no option {option}")
    options = [given[field] for field in fields]
    return rpc.rpc_async(owner, f"shard for torch::optim::{name}Options", (parameters, options))


class Methods:
    """Has the methods of a Python owner's shard, each of which returns a future."""

    def __init__(self, shard: rpc.RRef[Any], optimizer_name: str) -> None:
        self._shard = shard.rpc_async()
        self._name = optimizer_name

    def gradient_norm(self, _context_id: int) -> Any:
        return _then(self._shard.squared_gradient_norm(), math.sqrt)

    def step(self, _context_id: int, scale: float, rate: float | None) -> Any:
        return self._shard.step([] if rate is None else [rate], scale)

    def kind(self) -> Any:
        return _then(self._shard.shapes(), lambda shapes: (f"libtorch's {self._name}", shapes))

    def state_dict(self) -> Any:
        return self._shard.state()

    def load_state_dict(self, state: Any) -> Any:
        return self._shard.load_state(state)


def _then(future: rpc.Future[Any], convert: Any) -> Any:
    """Unlike `Future.then`, this keeps the type of an error."""
    return SimpleNamespace(wait=lambda: convert(future.wait()))
