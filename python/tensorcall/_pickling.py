"""Turns a value into a pickle, and the parts that travel beside it.

Protocol 5 lets buffers stay out of a pickle, and hands them back in order when it is loaded. A
tensor or a reference takes the place of such a buffer, so the library sees it however deep it lies.
"""

import functools
import io
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle
import torch

from tensorcall._core import native
from tensorcall._errors import UsageError

Pickled = tuple[bytes, list[Any]]

# These say how objects of exactly one class are sent.
reducers: dict[type, Callable[[Any], Any]] = {}

_PROTOCOL = 5
# Copying a smaller array into the pickle costs less than sending it apart.
_SMALLEST_BUFFER_APART = 4096
_PLACEHOLDER = pickle.PickleBuffer(bytearray())
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


def dumps(value: Any, arrays_apart: bool = True) -> Pickled:
    kind = type(value)
    if kind in _ATOMS:
        return pickle.dumps(value, _PROTOCOL), []
    if kind is torch.Tensor and _can_travel(value):
        return b"", [value]
    file = io.BytesIO()
    parts = _Parts()
    is_in_band = parts.is_in_band if arrays_apart else _is_array
    pickler = _Pickler(file, _PROTOCOL, buffer_callback=is_in_band)
    pickler.parts = parts
    pickler.dump(value)
    return file.getvalue(), parts


def loads(data: bytes, parts: list[Any]) -> Any:
    return pickle.loads(data, buffers=parts) if data else parts[0]


def _is_array(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _PLACEHOLDER


class _Parts(list[Any]):
    __slots__ = ()

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer is _PLACEHOLDER:
            return False
        memory = buffer.raw()
        if memory.nbytes < _SMALLEST_BUFFER_APART:
            return True
        self.append(memory)
        return False


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    parts: _Parts

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType or isinstance(value, type):
            # cloudpickle would copy all of `__main__`'s by value. But a program's functions must
            # use the globals of the worker that runs them, as they do under torch.
            if value is _part or _has_a_name(value):
                return NotImplemented
            return super().reducer_override(value)
        if kind is native.Reference or (kind is torch.Tensor and _can_travel(value)):
            self.parts.append(value)
            return _part, (_PLACEHOLDER,)
        if kind in reducers:
            return reducers[kind](value)
        if issubclass(kind, torch.Tensor):
            return self._reduce_other_tensor(value)
        if hasattr(kind, "_reduce_for_rpc"):
            return value._reduce_for_rpc()
        if kind is torch.jit.ScriptFunction:
            return _reduce_script_function(value)
        if issubclass(kind, torch.jit.ScriptModule):
            saved = io.BytesIO()
            torch.jit.save(value, saved)
            return _script_module, (saved.getvalue(),)
        return NotImplemented

    def _reduce_other_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        is_plain = (
            kind.__reduce_ex__ in _PLAIN_REDUCERS
            and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        )
        if is_plain and _can_travel(tensor):
            self.parts.append(tensor)
            state = torch._utils._get_obj_state(tensor)  # type: ignore[no-untyped-call]
            return _subclass_part, (_PLACEHOLDER, kind), state or None, None, None, _set_state
        if tensor.requires_grad and torch.is_grad_enabled() and native.current_context():
            raise UsageError(
                f"this {kind.__name__} travels inside its pickle, so its gradient could not come "
                "back; send a plain tensor, or detach() it"
            )
        return NotImplemented


def _can_travel(tensor: torch.Tensor) -> bool:
    return not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def _has_a_name(value: Any) -> bool:
    """Returns whether the standard pickler can name the function or class."""
    found = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _part(part: Any) -> Any:
    return part


def _subclass_part(tensor: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    # A constructor would make another tensor, and so cut this one out of the context's graph.
    tensor.__class__ = kind
    return tensor


def _set_state(tensor: torch.Tensor, state: Any) -> None:
    torch._utils._set_obj_state(tensor, state)  # type: ignore[no-untyped-call]


@functools.cache
def _reduce_script_function(function: Any) -> Any:
    # TorchScript's references and calls are bound to torch's agent, and those of its source are not.
    source = getattr(function, "_torchdynamo_inline", None)
    if source is not None and re.search("RRef|prim::rpc_", str(function.inlined_graph)):
        return _source_of, (f"{source.__module__}:{source.__qualname__}",)
    return _script_function, (function.qualified_name,)


def _source_of(name: str) -> Any:
    function = pkgutil.resolve_name(name)
    return getattr(function, "_torchdynamo_inline", function)


def _script_function(name: str) -> Any:
    function = torch.jit._state._python_cu.find_function(name)
    if function is None:
        raise AttributeError(
            f"the TorchScript function {name} has not been compiled on this worker"
        )
    return function


def _script_module(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved))  # type: ignore[no-untyped-call]
