"""Remote modules that run one after another, on micro-batches."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch

from tensorcall import _pickling, rpc
from tensorcall._core import native
from tensorcall.nn import RemoteModule

__all__ = ["Pipeline", "whole"]

Loss = Callable[..., torch.Tensor]


@dataclasses.dataclass(frozen=True)
class whole:
    """Marks a side input that every micro-batch gets uncut, such as a causal mask."""

    value: Any


class Pipeline:
    """Cuts a batch into micro-batches, so that all the stages work at once.

    A stage takes the result of the one before it, or the elements of that result if it is a tuple.
    Keyword arguments are side inputs, and each goes to the stages whose `forward` names it. The
    tensors in a batch, in its targets and in side inputs are cut along their first dimensions.

    >>> stages = [RemoteModule(f"worker{n}", torch.nn.Linear, args=(4, 4)) for n in (1, 2)]
    >>> pipeline = Pipeline(stages, micro_batches=4)
    >>> with autograd.context() as context_id:
    ...     loss = pipeline.forward_backward(torch.nn.functional.mse_loss, inputs, targets)
    ...     optimizer.step(context_id)

    Args:
        recompute: Whether a stage keeps only its inputs, and runs its forward pass again before the
            backward pass. That run has the same random numbers, and changes no buffer.
        loss_reduction: With "mean", each micro-batch's loss counts by its share of the rows.
    """

    def __init__(
        self,
        stages: Iterable[RemoteModule],
        micro_batches: int,
        *,
        recompute: bool = False,
        loss_reduction: Literal["mean", "sum"] = "mean",
    ) -> None:
        if loss_reduction not in ("mean", "sum"):
            raise ValueError(f"loss_reduction is 'mean' or 'sum', not {loss_reduction!r}")
        self.stages = list(stages)
        for stage in self.stages:
            if not isinstance(stage, RemoteModule):
                raise TypeError(f"a stage must be a RemoteModule, not a {type(stage).__name__}")
        modules = [stage.module_rref for stage in self.stages]
        runners = [rpc.remote(module.owner(), _Stage, (module,)) for module in modules]
        self._keywords = [runner.rpc_sync().keywords() for runner in runners]
        self._pipeline = native.Pipeline(
            [runner._reference for runner in runners],
            micro_batches,
            recompute,
            loss_reduction == "sum",
        )

    def __call__(self, batch: Any, /, **side_inputs: Any) -> Any:
        """Returns the last stage's results, with their tensors joined along the first dimension."""
        return self._pipeline.forward(*self._pickles(batch, side_inputs))

    forward = __call__

    def loss(self, loss: Loss, batch: Any, /, *targets: Any, **side_inputs: Any) -> torch.Tensor:
        """Returns the batch's loss, which the last stage computes as `loss(result, *targets)`."""
        return self._pipeline.loss(*self._pickles(batch, side_inputs, loss, targets))

    def forward_backward(
        self, loss: Loss, batch: Any, /, *targets: Any, **side_inputs: Any
    ) -> float:
        """Returns that loss, and adds its gradients to this thread's autograd context.

        The stages alternate forward and backward passes (1F1B), so none holds the activations of
        more micro-batches than there are stages.
        """
        return self._pipeline.forward_backward(*self._pickles(batch, side_inputs, loss, targets))

    def remote_parameters(self) -> list[rpc.RRef[torch.nn.Parameter]]:
        """Returns references to the parameters of all the stages, from the first to the last."""
        return [parameter for stage in self.stages for parameter in stage.remote_parameters()]

    def train(self, mode: bool = True) -> "Pipeline":
        for stage in self.stages:
            stage.train(mode)
        return self

    def eval(self) -> "Pipeline":
        return self.train(False)

    def _pickles(
        self, batch: Any, side_inputs: dict[str, Any], *others: Any
    ) -> list[_pickling.Pickled]:
        for name in side_inputs:
            if not any(names is None or name in names for names in self._keywords):
                raise TypeError(f"no stage's forward has a parameter {name!r}")
        cut = {name: v for name, v in side_inputs.items() if not isinstance(v, whole)}
        uncut = {name: v.value for name, v in side_inputs.items() if isinstance(v, whole)}
        return [_dumps(value) for value in (batch, cut, uncut, *others)]


def _dumps(value: Any) -> _pickling.Pickled:
    # The library would take the memory of an array for a tensor, and cut it.
    return _pickling.dumps(value, arrays_apart=False)


class _Stage:
    """Runs a module on its worker, for the extension."""

    def __init__(self, module: rpc.RRef[torch.nn.Module]) -> None:
        self._module = module.local_value()
        self.parameters = list(self._module.parameters())
        self._buffers = dict(self._module.named_buffers())
        self.buffers = list(self._buffers.values())
        self._keywords = _keywords_of(self._module)

    def keywords(self) -> set[str] | None:
        return self._keywords

    def __call__(self, value: Any, cut: dict[str, Any], uncut: dict[str, Any]) -> _pickling.Pickled:
        names = self._keywords
        side_inputs = {k: v for k, v in (cut | uncut).items() if names is None or k in names}
        result = self._module(*(value if type(value) is tuple else (value,)), **side_inputs)
        # The module may assign another tensor to a buffer, and the library knows only the first.
        for name, buffer in self._buffers.items():
            owner, _, attribute = name.rpartition(".")
            if (now := self._module.get_buffer(name)) is not buffer:
                buffer.data = now.detach()
                setattr(self._module.get_submodule(owner), attribute, buffer)
        return _dumps(result)


def _keywords_of(module: torch.nn.Module) -> set[str] | None:
    """Returns the names of its `forward`'s parameters, or None if that takes any keyword."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return _keywords_of(module.module)
    if isinstance(module, torch.jit.ScriptModule):
        return {argument.name for argument in module.forward.schema.arguments}  # type: ignore[attr-defined]
    parameters = inspect.signature(module.forward).parameters
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else set(parameters)
