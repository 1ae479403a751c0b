"""Makes a type of the name that a signature gives it, such as `list<struct<x: f64, y: f64>>`."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorcall._typed import wire

# The makers of "rref" and "queue", which the modules of those classes add. One gets the whole name,
# the text between its brackets, and a function that parses that text.
handles: dict[str, Callable[[str, str, Callable[[], wire.Type]], wire.Type]] = {}

_CONTAINERS = {"list": wire.List, "set": wire.SetOf, "map": wire.Map, "optional": wire.Optional}


@functools.lru_cache(maxsize=4096)
def parse(name: str) -> wire.Type:
    return _Parser(iter(())).parse(name)


def parse_with_classes(name: str, classes: Iterable[Any]) -> wire.Type:
    """`classes` has one for each string, enum and struct with fields, in the order of the name."""
    return _Parser(iter(classes)).parse(name)


def default_classes(name: str) -> list[None]:
    """Returns what `parse_with_classes` takes for a name whose values have no classes of their own."""
    defaults: list[None] = []

    def count() -> Iterator[None]:
        while True:
            defaults.append(None)
            yield None

    _Parser(count()).parse(name)
    return defaults


def split(text: str) -> list[str]:
    """Splits at the commas that are in no brackets."""
    parts, start, depth = [], 0, 0
    for mark in re.finditer(r"[<(,)>]", text):
        depth += (mark[0] in "<(") - (mark[0] in ">)")
        if mark[0] == "," and depth == 0:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()] if text else []


class Stream(wire.Type):
    """The result of a function that is called with `rpc_stream`."""


class _Parser:
    def __init__(self, classes: Iterator[Any]) -> None:
        self._classes = classes
        # For each type that is being parsed, the mentions of it from within.
        self._mentions: list[list[wire.Outer]] = []

    def parse(self, name: str) -> wire.Type:
        if name == "string":
            return wire.Text(name, as_bytes=next(self._classes, None) is bytes)
        if name in wire.PLAIN:
            return wire.PLAIN[name]
        if (levels := re.fullmatch(r"outer(\d+)", name)) and int(levels[1]) <= len(self._mentions):
            mention = wire.Outer(name)
            self._mentions[-int(levels[1])].append(mention)
            return mention
        composite = re.fullmatch(r"([a-z]+)(\d*)<(.*)>", name)
        if composite is None:
            return wire.Type(name)
        self._mentions.append([])
        made = self._compose(name, *composite.groups())
        for mention in self._mentions.pop():
            mention.target = made
        return made

    def _compose(self, name: str, head: str, extent: str, inside: str) -> wire.Type:
        if head in handles:
            return handles[head](name, inside, lambda: self.parse(inside))
        texts = split(inside)
        if head == "struct":
            kind = next(self._classes, None) or wire.Struct
            labelled = (text.partition(": ") for text in texts)
            return wire.Fields(name, {label: self.parse(text) for label, _, text in labelled}, kind)
        if head == "enum":
            return wire.enum_type(name, self.parse(inside), next(self._classes, None) or int)
        if head == "duration":
            return wire.duration_type(name, self.parse(texts[0]), int(texts[1]), int(texts[2]))
        if head == "time":
            return self.parse(texts[1])
        parts = [self.parse(text) for text in texts]
        if head in _CONTAINERS:
            return _CONTAINERS[head](name, parts)
        match head:
            case "array":
                return wire.Tuple(name, parts * int(extent), list)
            case "tuple" | "example":
                return wire.Tuple(name, parts)
            case "variant":
                return wire.Variant(name, parts)
            case "complex":
                return wire.complex_type(name, parts[0])
            case "stream":
                return Stream(name, parts)
        return wire.Type(name)
