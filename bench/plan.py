"""What the benchmark measures. A new row or column is a new entry here."""

from dataclasses import dataclass, field
from enum import Enum, auto


class Unit(Enum):
    SECONDS = auto()
    SHARE_OF_A_CORE = auto()
    BYTES = auto()


@dataclass(frozen=True)
class Workload:
    """A row. `kind` names a function of both worker.cpp and torch_worker.py, which gets `size`."""

    name: str
    title: str
    kind: str
    size: int
    unit: Unit = Unit.SECONDS


class Library(Enum):
    TENSORCALL = auto()
    PYTORCH = auto()


@dataclass(frozen=True)
class Contender:
    """A column: a library with its settings."""

    name: str
    library: Library
    flags: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Setup:
    """A table. Each ratio is the time of `peer` over that of one of `ours`."""

    name: str
    title: str
    ours: tuple[Contender, ...]
    peer: Contender

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return (*self.ours, self.peer)


def echo(count: int, unit: str) -> Workload:
    size = count * {"B": 1, "KiB": 2**10, "MiB": 2**20}[unit]
    return Workload(f"echo-{count}{unit}", f"round trip, {count} {unit}", "round_trip", size)


def chain(calls: int) -> Workload:
    title = "1 call" if calls == 1 else f"{calls} chained calls"
    return Workload(f"backward-{calls}", f"forward and backward, {title}", "backward", calls)


WORKLOADS = (
    echo(16, "B"),
    echo(4, "KiB"),
    echo(64, "KiB"),
    echo(1, "MiB"),
    echo(16, "MiB"),
    echo(64, "MiB"),
    Workload("burst", "burst of 256 rpc_async", "burst", 256),
    Workload("remote", "remote, then to_here", "remote_then_fetch", 16),
    *map(chain, (1, 20, 50, 100, 200)),
    Workload("idle", "idle CPU of a worker", "idle", 1000, Unit.SHARE_OF_A_CORE),
)

# For tensorcall alone, in a table of its own.
MEMORY = Workload("memory", "Resident memory after", "context_memory", 100_000, Unit.BYTES)

ON_HOST = (Contender("tensorcall", Library.TENSORCALL),)
PROCESS_GROUP = Contender(
    "ProcessGroup", Library.TENSORCALL, environment={"TENSORCALL_BACKEND": "process_group"}
)
ON_TCP = (
    Contender("tensorcall", Library.TENSORCALL, environment={"TENSORCALL_SAME_HOST_SHORTCUTS": "0"}),
)


def pytorch(*flags: str) -> Contender:
    return Contender("PyTorch", Library.PYTORCH, flags)


SETUPS = (
    Setup("host", "One host, default options", ON_HOST, pytorch()),
    Setup("tcp", "TCP only", (*ON_TCP, PROCESS_GROUP), pytorch("--tcp-only")),
    Setup("host-script", "One host, TorchScript", ON_HOST, pytorch("--torchscript")),
    Setup("tcp-script", "TCP only, TorchScript", ON_TCP, pytorch("--tcp-only", "--torchscript")),
)
DEFAULT_SETUPS = ("host", "tcp")
