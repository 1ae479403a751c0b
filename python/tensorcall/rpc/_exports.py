"""Functions that C++ workers, and Python ones, can call by name."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from tensorcall import _producers, _serving
from tensorcall._core import native
from tensorcall._errors import UsageError
from tensorcall._typed import annotations, functions, parsing, wire
from tensorcall.rpc import _agent

F = TypeVar("F", bound=Callable[..., Any])

_exports: dict[str, "_Export"] = {}


def export(name: str) -> Callable[[F], F]:
    """Registers a function under a name, with the signature that its annotations give it.

    It must come before `init_rpc`. C++ calls this one as
    `rpc::Function<"policy.act", int64_t(at::Tensor)>`:

    >>> @rpc.export("policy.act")
    ... def act(state: torch.Tensor) -> int:
    ...     return int(policy(state).argmax())
    """
    if not isinstance(name, str) or not name:
        raise TypeError('export takes the name of the function, as in @rpc.export("policy.act")')

    def register(function: F) -> F:
        if _agent._is_current_rpc_agent_set():
            raise UsageError(f"cannot export {name!r}: that must come before init_rpc")
        exported = _Export(name, function)
        # A module that runs again, as in a notebook, replaces its own functions.
        if name in _exports and _exports[name].origin != exported.origin:
            raise UsageError(f"{name!r} is exported already, by {'.'.join(_exports[name].origin)}")
        _exports[name] = exported
        return function

    return register


def all_exports() -> list[tuple[str, str, Callable[..., Any]]]:
    return [(name, exported.signature, exported.serve) for name, exported in _exports.items()]


class _Export:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        self.origin = function.__module__, getattr(function, "__qualname__", repr(function))
        signature = inspect.signature(function)
        described = function if inspect.isroutine(function) else type(function).__call__
        hints = typing.get_type_hints(described, include_extras=True)
        for parameter in signature.parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                raise TypeError(f"cannot export {name!r}: C++ has no parameter like {parameter}")
        self._parameters = [self._type_of(hints, key) for key in signature.parameters]
        self._result = self._type_of(hints, "return")
        names = ", ".join(parameter.name for parameter in self._parameters)
        self.signature = f"({names}) -> {self._result.name}"

    def _type_of(self, hints: dict[str, Any], key: str) -> wire.Type:
        subject = "its result" if key == "return" else f"its parameter {key}"
        if key not in hints:
            raise TypeError(f"cannot export {self._name!r}: {subject} needs an annotation")
        try:
            return annotations.type_of(hints[key], is_result=key == "return")
        except TypeError as error:
            raise TypeError(f"cannot export {self._name!r}: in {subject}, {error}") from None

    def serve(self, source: native.Input, keeps_result: bool) -> Any:
        """`serve_export` in the extension says what this returns."""
        try:
            arguments = [parameter.read(source) for parameter in self._parameters]
            source.finish()
            result = self._function(*arguments)
            if isinstance(self._result, parsing.Stream):
                return _producers.make(result, kind=self._result.parts[0])
            encode = None if keeps_result else self._encode
            return _serving.result_of(self._function, result, encode)
        except Exception as error:
            _serving.report(error)
            raise

    def _encode(self, result: Any) -> wire.Pieces:
        return functions.encode(self._result, result, f"the result of {self._name}")
