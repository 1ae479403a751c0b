"""A module that lives on another worker."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from tensorcall import rpc
from tensorcall._errors import UsageError

__all__ = ["RemoteModule"]

# These are all that a copy on another worker gets.
_REMOTE_MODULE_PICKLED_ATTRIBUTES = ("on", "device", "module_rref")

# On the handle, each of these would quietly leave out the module that it stands for.
_REFUSED_METHODS = """
    add_module apply bfloat16 buffers children cpu cuda double extra_repr float half ipu
    load_state_dict modules named_buffers named_children named_modules named_parameters parameters
    register_backward_hook register_buffer register_forward_hook register_forward_pre_hook
    register_parameter requires_grad_ share_memory state_dict to type xpu zero_grad
"""


class RemoteModule(torch.nn.Module):
    """Makes `module_cls(*args, **kwargs)` on a worker, and stands for it.

    `remote_device` is "worker1", "worker1/cuda:0" or "rank:1/cpu". The handle can be sent to other
    workers, and gradients flow through its calls in an autograd context.

    >>> layer = RemoteModule("worker1/cpu", torch.nn.Linear, args=(4, 2))
    >>> layer(torch.ones(3, 4)).shape
    torch.Size([3, 2])
    """

    on: str | int
    device: str
    module_rref: rpc.RRef[torch.nn.Module]

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.on, self.device = _parse(remote_device)
        self.module_rref = rpc.remote(
            self.on, _make, args=(module_cls, args or (), kwargs or {}, self.device)
        )

    @staticmethod
    def init_from_module_rref(
        remote_device: str, module_rref: rpc.RRef[torch.nn.Module]
    ) -> "RemoteModule":
        """Returns a handle for a module that exists already."""
        return _handle(RemoteModule, *_parse(remote_device), module_rref)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module, and returns its output."""
        return rpc.rpc_sync(self.module_rref.owner(), _forward, self._request(args, kwargs))

    def forward_async(self, *args: Any, **kwargs: Any) -> rpc.Future[Any]:
        """Calls the module, and returns a future of its output."""
        return rpc.rpc_async(self.module_rref.owner(), _forward, self._request(args, kwargs))

    def remote_parameters(self, recurse: bool = True) -> list[rpc.RRef[torch.nn.Parameter]]:
        """Returns references to the module's parameters, as a DistributedOptimizer takes them."""
        owner = self.module_rref.owner()
        return list(rpc.rpc_sync(owner, _parameters, (self.module_rref, recurse)))

    def get_module_rref(self) -> rpc.RRef[torch.nn.Module]:
        return self.module_rref

    def train(self, mode: bool = True) -> "RemoteModule":
        """Sets the mode of the module on its worker, and returns this handle."""
        rpc.rpc_sync(self.module_rref.owner(), _train, (self.module_rref, mode))
        self.training = mode
        return self

    def __repr__(self) -> str:
        return f"RemoteModule(on={self.on!r}, device={self.device!r})"

    def __getstate__(self) -> NoReturn:
        raise UsageError("a RemoteModule can be pickled only as a part of a remote call")

    def _reduce_for_rpc(self) -> Any:
        attributes = (getattr(self, name) for name in _REMOTE_MODULE_PICKLED_ATTRIBUTES)
        return _handle, (type(self), *attributes)

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        device_maps = rpc.api._get_current_rpc_agent().options.device_maps
        is_mapped = self.module_rref.owner_name() in device_maps
        return self.module_rref, self.device, is_mapped, args, kwargs


_RemoteModule = RemoteModule


def _refusal(name: str) -> Callable[..., NoReturn]:
    other = "remote_parameters" if name == "parameters" else "get_module_rref"

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        # Programs written for torch expect this type, and may look for these words.
        raise ValueError(
            f"Method ``{name}`` not supported for RemoteModule. Please use ``{other}`` instead."
        )

    return refuse


for _name in _REFUSED_METHODS.split():
    setattr(RemoteModule, _name, _refusal(_name))


def _parse(remote_device: str) -> tuple[str | int, str]:
    worker, slash, device = (part.strip() for part in remote_device.partition("/"))
    if not worker or "/" in device or (slash and not device):
        raise ValueError(f"{remote_device!r} is not like 'worker1', 'worker1/cpu' or 'rank:1/cpu'")
    kind, _, rank = worker.partition(":")
    on = int(rank) if kind.lower() == "rank" and rank.isdigit() else worker
    return on, str(torch.device(device.lower() or "cpu"))


def _handle(
    kind: type[RemoteModule], on: str | int, device: str, module: rpc.RRef[torch.nn.Module]
) -> RemoteModule:
    handle = kind.__new__(kind)
    torch.nn.Module.__init__(handle)
    handle.on, handle.device, handle.module_rref = on, device, module
    return handle


def _make(
    module_cls: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], device: str
) -> torch.nn.Module:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        # torch raises this type too.
        raise ValueError(f"module_cls made a {type(module).__name__}, not an nn.Module")  # noqa: TRY004
    return module.to(device)


def _forward(
    module: rpc.RRef[torch.nn.Module],
    device: str,
    is_mapped: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if device == "cpu":
        return module.local_value()(*args, **kwargs)
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    output = module.local_value()(*args, **kwargs)
    # Without a device map, only tensors on the CPU can go back.
    return output if is_mapped else tree_map_only(torch.Tensor, torch.Tensor.cpu, output)


def _parameters(
    module: rpc.RRef[torch.nn.Module], recurse: bool
) -> list[rpc.RRef[torch.nn.Parameter]]:
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters(recurse)]


def _train(module: rpc.RRef[torch.nn.Module], mode: bool) -> None:
    module.local_value().train(mode)
