"""Backward passes through remote calls, as in `torch.distributed.autograd`.

>>> with autograd.context() as context_id:
...     loss = rpc.rpc_sync("worker1", torch.mul, args=(weights, 2)).sum()
...     autograd.backward(context_id, [loss])
...     autograd.get_gradients(context_id)[weights]
tensor([2., 2.])
"""

from collections.abc import Sequence

import torch

from tensorcall._core import native

__all__ = ["backward", "context", "get_gradients", "is_available"]


def is_available() -> bool:
    return True


class context:
    """Records this thread's calls, and those that they cause, for the length of a `with` block.

    It gives the context's id. Afterwards the context closes on every worker, with its gradients.
    """

    def __enter__(self) -> int:
        self._context = native.Context()
        return self._context.id()

    def __exit__(self, *exception: object) -> None:
        self._context.close()


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """Adds the gradient of the sum of `roots`, which are scalars, to the context.

    It returns once every worker that the graph reaches has its gradients. No `.grad` changes.
    """
    if not isinstance(roots, (list, tuple)):
        raise TypeError(f"roots must be a list of tensors, not a {type(roots).__name__}")
    native.backward(context_id, roots, retain_graph)


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """Returns the gradients that the context holds on this worker, by their leaves."""
    return native.gradients(context_id)
