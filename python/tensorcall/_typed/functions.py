"""The functions that a worker has registered by name, and their signatures."""

import contextlib
import difflib
import functools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorcall._core import native
from tensorcall._errors import Error, ProtocolError
from tensorcall._typed import parsing, wire

_SYNC = 0
_CONSTRUCTOR = "new "
_PYTHON_HANDLER = "(Python function)"


class Function:
    """`signature` is such as `(tensor, f64) -> tensor`. A constructor's has no result."""

    def __init__(self, name: str, signature: str) -> None:
        self.name = name
        self.signature = signature
        self.class_name = name.removeprefix(_CONSTRUCTOR) if name.startswith(_CONSTRUCTOR) else ""

    def __str__(self) -> str:
        return self.name + self.signature

    @functools.cached_property
    def parameters(self) -> list[wire.Type]:
        inside = self.signature.partition(" -> ")[0][1:-1]
        return [parsing.parse(name) for name in parsing.split(inside)]

    @functools.cached_property
    def result(self) -> wire.Type:
        return parsing.parse(self.signature.partition(" -> ")[2] or self.class_name)

    @functools.cached_property
    def readable_result(self) -> wire.Type:
        """This raises before the call is made if its result could not be read."""
        for part in self.result.walk():
            if type(part) is wire.Type:
                raise TypeError(
                    f"Python cannot convert the {part.name} that {self} returns; remote() leaves a "
                    "result on its worker"
                )
        return self.result

    def write(self, arguments: Sequence[Any]) -> wire.Pieces:
        if len(arguments) != len(self.parameters):
            raise TypeError(f"{self} takes {len(self.parameters)} arguments, not {len(arguments)}")
        pieces: wire.Pieces = []
        for index, parameter in enumerate(self.parameters):
            try:
                parameter.write(arguments[index], pieces)
            except wire.Mismatch as error:
                raise TypeError(f"{self}: at args[{index}]{error.place}, {error}") from None
        return pieces


def choose(
    overloads: Sequence[Function], arguments: Any, keywords: Mapping[str, Any] | None
) -> tuple[Function, wire.Pieces]:
    """Returns the first that takes the arguments, and those as it takes them."""
    if keywords:
        raise TypeError(f"{overloads[0]} takes its arguments by position")
    arguments = () if arguments is None else tuple(arguments)
    faults = []
    for function in overloads:
        try:
            return function, function.write(arguments)
        except TypeError as error:
            faults.append(str(error))
    raise TypeError("; ".join(faults))


class Listing:
    """What one life of a worker has registered."""

    def __init__(self, worker: str | int, life: int, entries: list[Any]) -> None:
        self.life = life
        self._worker = worker
        self._by_name: dict[str, list[Function]] = {}
        self.users: list[Function] = []
        # Of two constructors, that with integers comes first, since a float takes an int too.
        for entry in sorted(
            entries, key=lambda e: (e.name, e.signature.count("float"), e.signature)
        ):
            function = Function(entry.name, entry.signature)
            self._by_name.setdefault(entry.name, []).append(function)
            if entry.is_users and not re.search(r"\(Python |tensorcall::python::", entry.name):
                self.users.append(function)
        self.is_python = _PYTHON_HANDLER in self._by_name

    def find(self, name: str) -> list[Function]:
        """Returns the function of that name, or the constructors of that class."""
        if found := self._by_name.get(name) or self._by_name.get(_CONSTRUCTOR + name):
            return found
        known = {function.class_name or function.name for function in self.users}
        close = [one for one in sorted(known) if one.endswith("::" + name)]
        close = close or difflib.get_close_matches(name, known)
        hint = f"did you mean {' or '.join(close)}?" if close else "list_functions() shows what is"
        raise ProtocolError(f"{name!r} is not registered on worker {self._worker!r}; {hint}")

    def methods(self, class_name: str, name: str) -> list[Function]:
        """With no class's name, this returns all methods of that name."""
        if class_name:
            return self._by_name.get(f"{class_name}::{name}", [])
        return [function for function in self.users if function.name.endswith("::" + name)]

    def class_of(self, result: wire.Type) -> str:
        """Returns the C++ name of the type, or nothing if its signature does not tell."""
        if result.name == "tensor":
            return "at::Tensor"
        return result.name if any(n.startswith(result.name + "::") for n in self._by_name) else ""


_LIST = Function(
    "tensorcall.functions", "() -> list<struct<name: string, signature: string, is_users: bool>>"
)
_listings: dict[str | int, Listing] = {}


def listing_of(worker: str | int, timeout: float | None = None) -> Listing:
    """Asks the worker the first time, and again if it has been restarted."""
    life = native.life_of(worker)
    listing = _listings.get(worker)
    if listing is None or listing.life != life:
        source = native.call(_SYNC, worker, _LIST.name, _LIST.signature, [], timeout)
        listing = _listings[worker] = Listing(worker, life, read_all(_LIST.result, source))
    return listing


def find_on_any(
    workers: list[str | int], name: str, timeout: float
) -> tuple[list[Function], list[native.Outcome]]:
    """Finds the name on the first worker to show it. If none answers, returns each one's failure."""
    for worker in workers:
        listing = _listings.get(worker)
        if listing and listing.life == native.life_of(worker):
            with contextlib.suppress(ProtocolError):
                return listing.find(name), []
    calls = native.broadcast(workers, _LIST.name, _LIST.signature, [], timeout)
    waiting = list(zip(workers, calls, strict=True))
    answered = None
    while waiting:
        worker, call = waiting.pop(native.first_done([one for _, one in waiting], None) or 0)
        with contextlib.suppress(Error):
            call.wait()
            answered = listing_of(worker, timeout)
            return answered.find(name), []
    return (answered.find(name), []) if answered else ([], calls)


def forget_listings() -> None:
    _listings.clear()


def read_all(kind: wire.Type, source: native.Input) -> Any:
    value = kind.read(source)
    source.finish()
    return value


def read_any(source: native.Input) -> Any:
    """Reads a value that comes after the name of its type."""
    return read_all(parsing.parse(wire.STRING.read(source)), source)


def encode_as(value: Any, name: str) -> wire.Pieces:
    return encode(parsing.parse(name), value, "value")


def encode(kind: wire.Type, value: Any, subject: str) -> wire.Pieces:
    pieces: wire.Pieces = []
    try:
        kind.write(value, pieces)
    except wire.Mismatch as error:
        raise TypeError(f"at {subject}{error.place}, {error}") from None
    return pieces


def read_once(read: Callable[[native.Input], Any]) -> Callable[[native.Input], Any]:
    """Reading uses a message up, and several threads may wait for one future."""
    lock = threading.Lock()
    value: list[Any] = []
    # The exception itself would hold the frames that hold the future, where no collector looks.
    failure: list[str] = []

    def read_or_repeat(source: native.Input) -> Any:
        with lock:
            if failure:
                raise ProtocolError(f"the value could not be read: {failure[0]}")
            if not value:
                try:
                    value.append(read(source))
                except BaseException as error:
                    failure.append(repr(error))
                    raise
        return value[0]

    return read_or_repeat
