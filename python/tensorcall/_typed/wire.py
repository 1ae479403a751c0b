"""Each type that C++ codecs write, and how Python's values take that form.

A value is written as a list of pieces, which `python/native/typed.h` describes.
"""

import datetime
import enum
import numbers
import operator
import os
import pathlib
import reprlib
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from types import SimpleNamespace
from typing import Any

import torch

from tensorcall import _pickling
from tensorcall._core import native
from tensorcall._errors import ProtocolError

Pieces = list[Any]

_NUMBER_NAMES = ("i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "f32", "f64")
_NUMBER_FORMATS = dict(zip(_NUMBER_NAMES, "bhiqBHIQefd", strict=True))


class Mismatch(TypeError):
    """A value does not fit its type."""

    place = ""
    """Where it lies within the whole value, such as `[2].reward`."""

    def within(self, step: str) -> "Mismatch":
        self.place = step + self.place
        return self


class Struct(SimpleNamespace):
    """A C++ struct. Its fields are its attributes, and it unpacks into them."""

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(_as_key(list(self)))


class Type:
    """`name` is the type as a signature spells it."""

    natural: type | tuple[type, ...] = ()
    """The values for which a variant prefers this alternative."""

    def __init__(self, name: str, parts: Sequence["Type"] = ()) -> None:
        self.name = name
        self.parts = parts

    def write(self, value: Any, out: Pieces) -> None:
        raise self.mismatch(value, "Python cannot convert that type, which has a codec of its own")

    def read(self, source: native.Input) -> Any:
        raise TypeError(f"Python cannot convert {self.name}, which has a codec of its own")

    def walk(self) -> Iterator["Type"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def has_bytes(self) -> bool:
        """Returns whether it takes a byte even where its tensors travel apart."""
        return True

    def prefers(self, value: Any) -> bool:
        return isinstance(value, self.natural)

    def mismatch(self, value: Any, reason: str = "") -> Mismatch:
        text = f"{self.name} cannot take the {type(value).__name__} {reprlib.repr(value)}"
        return Mismatch(f"{text}: {reason}" if reason else text)


def size_bytes(size: int) -> bytes:
    digits = []
    while size >= 0x80:
        digits.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*digits, size])


def _is_numpy(value: Any, kind: str) -> bool:
    # Nothing is NumPy's in a program that has not imported it.
    return isinstance(value, getattr(sys.modules.get("numpy"), kind, ()))


def _as_key(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return value._make(map(_as_key, value))
    if isinstance(value, list | tuple):
        return tuple(map(_as_key, value))
    if isinstance(value, dict):
        return frozenset(map(_as_key, value.items()))
    return frozenset(value) if isinstance(value, set) else value


class Nothing(Type):
    """`void`, or a struct with no fields."""

    natural = type(None)

    def write(self, value: Any, out: Pieces) -> None:
        if value is not None:
            raise self.mismatch(value)

    def read(self, source: native.Input) -> None:
        return None

    def has_bytes(self) -> bool:
        return False


class Number(Type):
    def __init__(self, name: str, code: str) -> None:
        super().__init__(name)
        self.code = code
        self._format = struct.Struct("<" + code)

    def write(self, value: Any, out: Pieces) -> None:
        try:
            out.append(self._format.pack(value))
        except (struct.error, OverflowError, TypeError, ValueError, RuntimeError) as error:
            raise self.mismatch(value, str(error)) from None

    def read(self, source: native.Input) -> Any:
        return self._format.unpack(source.take(self._format.size))[0]

    def prefers(self, value: Any) -> bool:
        is_integer = isinstance(value, numbers.Integral)
        if self.code in "efd":
            return isinstance(value, numbers.Real) and not is_integer
        return is_integer and not isinstance(value, bool)


class Integer(Type):
    """A constructor's integer of any width: whether it is negative, and then its 64 bits."""

    def write(self, value: Any, out: Pieces) -> None:
        try:
            number = operator.index(value)
            out.append(struct.pack("<?q" if number < 0 else "<?Q", number < 0, number))
        except (struct.error, TypeError) as error:
            raise self.mismatch(value, str(error)) from None


class Bool(Type):
    natural = bool

    def write(self, value: Any, out: Pieces) -> None:
        if type(value) is not bool and not _is_numpy(value, "bool_"):
            raise self.mismatch(value)
        out.append(b"\1" if value else b"\0")

    def read(self, source: native.Input) -> bool:
        return source.take(1) != b"\0"


class Text(Type):
    """A `std::string`. Bytes that are not UTF-8 survive a round trip, as they do in file names."""

    natural = (str, bytes)

    def __init__(self, name: str, as_bytes: bool = False) -> None:
        super().__init__(name)
        self._as_bytes = as_bytes

    def write(self, value: Any, out: Pieces) -> None:
        if not isinstance(value, str | bytes | bytearray):
            raise self.mismatch(value)
        try:
            data = (
                value.encode(errors="surrogateescape") if isinstance(value, str) else bytes(value)
            )
        except UnicodeError as error:
            raise self.mismatch(value, str(error)) from None
        out += size_bytes(len(data)), data

    def read(self, source: native.Input) -> Any:
        data = source.take(source.count(1))
        return data if self._as_bytes else data.decode(errors="surrogateescape")


class Converted(Type):
    """A type that travels as another, and has a class of its own in Python."""

    def __init__(
        self,
        name: str,
        carrier: Type,
        natural: type | tuple[type, ...],
        to_carrier: Callable[[Any], Any],
        from_carrier: Callable[[Any], Any],
    ) -> None:
        super().__init__(name, [carrier])
        self.natural = natural
        self._to_carrier = to_carrier
        self._from_carrier = from_carrier

    def write(self, value: Any, out: Pieces) -> None:
        try:
            self.parts[0].write(self._to_carrier(value), out)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise self.mismatch(value, str(error)) from None

    def read(self, source: native.Input) -> Any:
        return self._from_carrier(self.parts[0].read(source))


def enum_type(name: str, number: Type, kind: type[Any] = int) -> Type:
    def to_number(value: Any) -> Any:
        return value.value if isinstance(value, enum.Enum) else value

    carrier = _NUMBERS["i8"] if number.name == "char" else number
    return Converted(name, carrier, enum.Enum if kind is int else kind, to_number, kind)


def complex_type(name: str, part: Type) -> Type:
    def to_pair(value: Any) -> tuple[Any, Any]:
        if not isinstance(value, numbers.Complex):
            raise TypeError("it is not a number")
        return value.real, value.imag

    return Converted(name, Tuple(name, [part, part]), complex, to_pair, lambda pair: complex(*pair))


def duration_type(name: str, count: Type, numerator: int, denominator: int) -> Type:
    """It takes a timedelta, or a number of seconds."""
    is_whole = not count.prefers(0.5)

    def to_count(value: Any) -> Any:
        if not isinstance(value, datetime.timedelta):
            value = datetime.timedelta(seconds=value)
        ticks = value // datetime.timedelta(microseconds=1) * denominator
        per_tick = numerator * 10**6
        return (2 * ticks + per_tick) // (2 * per_tick) if is_whole else ticks / per_tick

    def from_count(ticks: float) -> datetime.timedelta:
        return datetime.timedelta(microseconds=ticks * numerator * 10**6 / denominator)

    return Converted(name, count, datetime.timedelta, to_count, from_count)


class Tensor(Type):
    """None is an undefined tensor."""

    def write(self, value: Any, out: Pieces) -> None:
        if value is not None and not isinstance(value, torch.Tensor):
            if not _is_numpy(value, "ndarray"):
                raise self.mismatch(value)
            # torch can share only an array that is writable, forward and in this machine's order.
            if not (value.flags.writeable and value.dtype.isnative) or min((0, *value.strides)) < 0:
                value = value.astype(value.dtype.newbyteorder("="), order="C")
            try:
                value = torch.from_numpy(value)
            except (TypeError, ValueError) as error:
                raise self.mismatch(value, str(error)) from None
        out.append(value)

    def read(self, source: native.Input) -> Any:
        return source.tensor()

    def has_bytes(self) -> bool:
        return False

    def prefers(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) or _is_numpy(value, "ndarray")


class Pickle(Type):
    """Any value, between two Python workers."""

    def write(self, value: Any, out: Pieces) -> None:
        out.append(_pickling.dumps(value))

    def read(self, source: native.Input) -> Any:
        return source.pickle()


class Optional(Type):
    def write(self, value: Any, out: Pieces) -> None:
        out.append(b"\0" if value is None else b"\1")
        if value is not None:
            self.parts[0].write(value, out)

    def read(self, source: native.Input) -> Any:
        return None if source.take(1) == b"\0" else self.parts[0].read(source)

    def prefers(self, value: Any) -> bool:
        return value is None or self.parts[0].prefers(value)


class Variant(Type):
    """A value takes the first alternative of its own kind that it fits, or else the first at all."""

    def write(self, value: Any, out: Pieces) -> None:
        start = len(out)
        for index, part in sorted(enumerate(self.parts), key=lambda one: not one[1].prefers(value)):
            out.append(size_bytes(index))
            try:
                return part.write(value, out)
            except Mismatch:
                del out[start:]
        raise self.mismatch(value)

    def read(self, source: native.Input) -> Any:
        index = source.size()
        if index >= len(self.parts):
            raise ProtocolError(f"bad message: {self.name} has no alternative {index}")
        return self.parts[index].read(source)

    def prefers(self, value: Any) -> bool:
        return any(part.prefers(value) for part in self.parts)


class Tuple(Type):
    natural = tuple

    def __init__(
        self, name: str, parts: Sequence[Type], build: Callable[[Iterable[Any]], Any] = tuple
    ) -> None:
        super().__init__(name, parts)
        self._build = build

    def write(self, value: Any, out: Pieces) -> None:
        items = _items_of(self, value)
        if len(items) != len(self.parts):
            raise self.mismatch(value, f"it has {len(items)} items")
        for index, (part, item) in enumerate(zip(self.parts, items, strict=True)):
            try:
                part.write(item, out)
            except Mismatch as error:
                raise error.within(f"[{index}]") from None

    def read(self, source: native.Input) -> Any:
        return self._build([part.read(source) for part in self.parts])

    def has_bytes(self) -> bool:
        return any(part.has_bytes() for part in self.parts)


def _items_of(kind: Type, value: Any) -> Sequence[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, str | Mapping):
        raise kind.mismatch(value)
    if isinstance(value, Iterator):  # An alternative that it does not fit would use it up.
        raise kind.mismatch(value, "make a list of it")
    try:
        return list(value)
    except TypeError:
        raise kind.mismatch(value) from None


class Fields(Tuple):
    """A struct. It takes a mapping with just its fields, or an object that has them."""

    def __init__(self, name: str, fields: Mapping[str, Type], kind: type[Any] = Struct) -> None:
        super().__init__(name, list(fields.values()))
        self._fields = fields
        self._kind = kind

    def write(self, value: Any, out: Pieces) -> None:
        is_mapping = isinstance(value, Mapping)
        if is_mapping and (unknown := value.keys() - self._fields.keys()):
            raise self.mismatch(value, f"the struct has no field {unknown.pop()!r}")
        for field, part in self._fields.items():
            try:
                item = value[field] if is_mapping else getattr(value, field)
            except (KeyError, AttributeError):
                raise self.mismatch(value, f"it lacks the field {field!r}") from None
            try:
                part.write(item, out)
            except Mismatch as error:
                raise error.within(f".{field}") from None

    def read(self, source: native.Input) -> Any:
        return self._kind(**{field: part.read(source) for field, part in self._fields.items()})

    def prefers(self, value: Any) -> bool:
        if self._kind is not Struct and not isinstance(value, Mapping | Struct):
            return isinstance(value, self._kind)
        if isinstance(value, Mapping):
            return value.keys() == self._fields.keys()
        own = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
        return {*(own or getattr(value, "__dict__", {}))} == self._fields.keys()


class List(Type):
    """An item that writes nothing is given a byte, so that the message bounds the count."""

    natural: type | tuple[type, ...] = (list, tuple, range)

    def write(self, value: Any, out: Pieces) -> None:
        items, part = _items_of(self, value), self.parts[0]
        out.append(size_bytes(len(items)))
        if type(part) is Number:
            try:
                return out.append(struct.pack(f"<{len(items)}{part.code}", *items))
            except (struct.error, OverflowError, TypeError, ValueError, RuntimeError):
                pass  # The loop finds the item at fault.
        is_padded = not part.has_bytes()
        for index, item in enumerate(items):
            start = len(out)
            try:
                part.write(item, out)
            except Mismatch as error:
                raise error.within(f"[{index}]") from None
            if is_padded:
                out.append(b"\0" if len(out) == start else ...)

    def read(self, source: native.Input) -> Any:
        part = self.parts[0]
        if type(part) is Number:
            width = struct.calcsize("<" + part.code)
            count = source.count(width)
            return list(struct.unpack(f"<{count}{part.code}", source.take(count * width)))
        if part.has_bytes():
            return [part.read(source) for _ in range(source.count(1))]
        items = []
        for _ in range(source.count(1)):
            before = source.remaining()
            items.append(part.read(source))
            if source.remaining() == before:
                source.take(1)
        return items


class SetOf(List):
    natural = AbstractSet

    def read(self, source: native.Input) -> Any:
        return set(map(_as_key, super().read(source)))


class Map(List):
    natural = Mapping

    def write(self, value: Any, out: Pieces) -> None:
        if not isinstance(value, Mapping):
            raise self.mismatch(value)
        super().write(list(value.items()), out)

    def read(self, source: native.Input) -> Any:
        pairs = super().read(source)
        entries = {_as_key(key): item for key, item in pairs}
        if len(entries) != len(pairs):
            raise TypeError(f"a dict cannot hold this {self.name}, which has a key twice")
        return entries


class Outer(Type):
    """Within a recursive type, the one that holds it."""

    target: Type

    def write(self, value: Any, out: Pieces) -> None:
        self.target.write(value, out)

    def read(self, source: native.Input) -> Any:
        return self.target.read(source)

    def prefers(self, value: Any) -> bool:
        return self.target.prefers(value)


def _bfloat16_bits(value: Any) -> int:
    return int(torch.tensor(value, dtype=torch.bfloat16).view(torch.int16))


def _from_bfloat16_bits(bits: int) -> float:
    return float(torch.tensor(bits, dtype=torch.int16).view(torch.bfloat16))


def _char_code(value: Any) -> int:
    (code,) = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    return int(code)


def _from_char_code(code: int) -> str:
    return bytes([code]).decode(errors="surrogateescape")


STRING = Text("string")
PICKLE = Pickle("pickle")
_NUMBERS = {name: Number(name, code) for name, code in _NUMBER_FORMATS.items()}

# The types whose names have no parts.
PLAIN: dict[str, Type] = {
    **_NUMBERS,
    **{
        one.name: one
        for one in (
            Nothing("void"),
            Nothing("struct"),
            Tuple("tuple", []),
            Bool("bool"),
            Integer("integer"),
            Number("float", "d"),
            Tensor("tensor"),
            STRING,
            PICKLE,
            Converted("bf16", _NUMBERS["i16"], float, _bfloat16_bits, _from_bfloat16_bits),
            Converted("char", _NUMBERS["u8"], (), _char_code, _from_char_code),
            Converted("path", STRING, os.PathLike, os.fspath, pathlib.Path),
            Converted("device", STRING, torch.device, lambda d: str(torch.device(d)), torch.device),
        )
    },
}
