"""Puts this package in the place of torch's RPC."""

import importlib
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType

_MODULES = {
    "torch.distributed.rpc": "tensorcall.rpc",
    "torch.distributed.rpc.api": "tensorcall.rpc.api",
    "torch.distributed.rpc.backend_registry": "tensorcall.rpc.backend_registry",
    "torch.distributed.rpc.constants": "tensorcall.rpc.constants",
    "torch.distributed.rpc.functions": "tensorcall.rpc.functions",
    "torch.distributed.rpc.internal": "tensorcall.rpc.internal",
    "torch.distributed.rpc.options": "tensorcall.rpc.options",
    "torch._C._distributed_rpc": "tensorcall.rpc",
    "torch.distributed.autograd": "tensorcall.autograd",
    "torch.distributed.optim.optimizer": "tensorcall.optim",
    "torch.distributed.nn.api.remote_module": "tensorcall.nn",
}
# These packages hold more than RPC, so they stay and get one name each.
_CLASSES = {
    "torch.distributed.optim": ("tensorcall.optim", "DistributedOptimizer"),
    "torch.distributed.nn": ("tensorcall.nn", "RemoteModule"),
}

# torch's objects and ours, by the id of torch's. Those are kept alive, since TorchScript knows some
# of them by their ids.
_replaced: dict[int, tuple[object, object]] = {}
_is_replaced = False


def replace_torch_rpc() -> None:
    """Makes torch's names for RPC lead to tensorcall, here and in the Pythons that this starts.

    That covers `torch.distributed.rpc`, `torch.distributed.autograd`, `DistributedOptimizer` and
    `RemoteModule`, also where a module has imported them already. Call it before `init_rpc`.

    >>> tensorcall.replace_torch_rpc()
    >>> torch.distributed.rpc.__name__
    'tensorcall.rpc'
    """
    global _is_replaced
    replace_in_children()
    if _is_replaced:
        return
    modules = {name: importlib.import_module(ours) for name, ours in _MODULES.items()}
    for name, module in modules.items():
        if theirs := sys.modules.get(name):
            _note_replacements(theirs, module)
    sys.modules.update(modules)
    _link_to_parents(modules)
    _rebind_globals()
    for package, (ours, name) in _CLASSES.items():
        setattr(importlib.import_module(package), name, getattr(sys.modules[ours], name))
    _link_to_parents(modules)  # Those imports have brought more of the parents.
    _is_replaced = True


def is_replaced() -> bool:
    return _is_replaced


def replace_in_children() -> None:
    startup = str(Path(__file__).with_name("_startup"))
    folders = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    if folders[:1] != [startup]:
        others = [folder for folder in folders if folder != startup]
        os.environ["PYTHONPATH"] = os.pathsep.join([startup, *others])


def _note_replacements(theirs: ModuleType, ours: ModuleType) -> None:
    _replaced[id(theirs)] = theirs, ours
    for name, old in vars(theirs).items():
        new = getattr(ours, name, None)
        is_code = inspect.isclass(old) or inspect.isroutine(old)
        if is_code and _is_from(new, "tensorcall") and _is_from(old, *_MODULES, "torch._C._dist"):
            _replaced[id(old)] = old, new


def _is_from(value: object, *prefixes: str) -> bool:
    return str(getattr(value, "__module__", "")).startswith(prefixes)


def _link_to_parents(modules: dict[str, ModuleType]) -> None:
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            setattr(sys.modules[parent], child, module)


def _rebind_globals() -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Asking a lazily loaded module for any attribute would load it.
            names = object.__getattribute__(module, "__dict__")
            for name in [name for name, value in list(names.items()) if id(value) in _replaced]:
                names[name] = _replaced[id(names[name])][1]
