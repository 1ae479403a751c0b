"""Finds the C++ type that a Python annotation stands for."""

import collections.abc
import dataclasses
import datetime
import enum
import pathlib
import types
import typing
from typing import Any

import torch

from tensorcall._typed import parsing, wire

_PLAIN = {
    type(None): "void",
    bool: "bool",
    int: "i64",
    float: "f64",
    complex: "complex<f64>",
    torch.Tensor: "tensor",
    torch.nn.Parameter: "tensor",
    torch.device: "device",
    pathlib.Path: "path",
    datetime.timedelta: "duration<i64, 1, 1000000>",
}
_LISTS = (list, collections.abc.Sequence)
_SETS = (set, collections.abc.Set)
_MAPS = (dict, collections.abc.Mapping)
_STREAMS = (
    collections.abc.Iterator,
    collections.abc.Iterable,
    collections.abc.Generator,
    collections.abc.AsyncIterator,
    collections.abc.AsyncIterable,
    collections.abc.AsyncGenerator,
)


def type_of(annotation: Any, is_result: bool = False) -> wire.Type:
    """Its values are read as the annotation's classes. Only a result can be a stream."""
    naming = _Naming()
    if is_result and typing.get_origin(annotation) in _STREAMS:
        name = f"stream<{naming.name(typing.get_args(annotation)[0])}>"
    else:
        name = naming.name(annotation)
    return parsing.parse_with_classes(name, naming.classes)


class _Naming:
    def __init__(self) -> None:
        self.classes: list[Any] = []
        self._outer: list[Any] = []

    def name(self, annotation: Any) -> str:
        annotation = type(None) if annotation is None else annotation
        if annotation in self._outer:
            return f"outer{self._outer[::-1].index(annotation) + 1}"
        self._outer.append(annotation)
        name = self._compose(annotation)
        self._outer.pop()
        return name

    def _compose(self, annotation: Any) -> str:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Annotated:
            return self._annotated(*arguments)
        if annotation in _PLAIN:
            return _PLAIN[annotation]
        if annotation in (str, bytes):
            self.classes.append(annotation)
            return "string"
        if origin in (typing.Union, types.UnionType):
            if type(None) not in arguments:
                return self._listed("variant", arguments)
            others = tuple(one for one in arguments if one is not type(None))
            return self._listed("optional", [typing.Union[others]])  # noqa: UP007
        if origin in _LISTS or (origin is tuple and arguments[1:] == (...,)):
            return self._listed("list", arguments[:1])
        if origin is tuple:
            return self._listed("tuple", arguments)
        if origin in _SETS:
            return self._listed("set", arguments)
        if origin in _MAPS:
            return self._listed("map", [types.GenericAlias(tuple, arguments)])
        if arguments and hasattr(origin, "_wire_name"):
            return str(origin._wire_name(arguments[0], self.name))
        if origin is None and isinstance(annotation, type):
            if issubclass(annotation, enum.Enum):
                self.classes.append(annotation)
                return "enum<i32>"
            if dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields"):
                return self._struct(annotation)
        raise TypeError(f"{annotation!r} stands for no C++ type")

    def _annotated(self, base: Any, *notes: Any) -> str:
        spelled = [note for note in notes if isinstance(note, str)]
        if not spelled:
            return self._compose(base)
        for part in parsing.parse(spelled[0]).walk():
            if type(part) is wire.Type:
                raise TypeError(f"{part.name!r} is not a type that Python can convert")
        is_enum = isinstance(base, type) and issubclass(base, enum.Enum)
        defaults = parsing.default_classes(spelled[0])
        self.classes += [base] if is_enum and len(defaults) == 1 else defaults
        return spelled[0]

    def _listed(self, head: str, parts: collections.abc.Sequence[Any]) -> str:
        return f"{head}<{', '.join(map(self.name, parts))}>" if parts else head

    def _struct(self, kind: Any) -> str:
        hints = typing.get_type_hints(kind, include_extras=True)
        is_dataclass = dataclasses.is_dataclass(kind)
        fields = (
            [field.name for field in dataclasses.fields(kind)] if is_dataclass else kind._fields
        )
        if not fields:
            return "struct"
        if missing := [field for field in fields if field not in hints]:
            raise TypeError(f"the field {missing[0]} of {kind.__name__} needs an annotation")
        self.classes.append(kind)
        return f"struct<{', '.join(f'{field}: {self.name(hints[field])}' for field in fields)}>"
