"""What the benchmark measures. A new row or column is a new entry here."""

from dataclasses import dataclass, field, replace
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
    TENSORCALL_PYTHON = auto()
    PYTORCH = auto()
    GRPC = auto()
    FLOOR = auto()
    TENSORCALL_DDP = auto()
    PYTORCH_DDP = auto()
    PYTHON_TO_PYTHON = auto()
    PYTHON_TO_CPP = auto()
    RAY = auto()
    MONARCH = auto()
    UCX = auto()
    CARTPOLE = auto()
    CARTPOLE_ALONE = auto()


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
    peer: Contender | None
    # These take turns with the others, on BYTE_WORKLOADS alone.
    references: tuple[Contender, ...] = ()

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return (*self.ours, self.peer) if self.peer else self.ours

    @property
    def rivals(self) -> tuple[Contender, ...]:
        """The default backend, and the peer."""
        return (self.ours[0], self.peer) if self.peer else self.ours[:1]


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
    Workload("idle", "idle CPU of a worker", "idle", 15_000, Unit.SHARE_OF_A_CORE),
)

BYTE_WORKLOADS = (echo(16, "B"), echo(1, "MiB"), echo(64, "MiB"))

CARTPOLE = (
    Workload("cartpole", "`rl_cartpole`, acting without a graph", "cartpole", 0),
    Workload("cartpole-graphs", "`rl_cartpole`, a graph for each step", "cartpole", 1),
)

FAN_IN = tuple(Workload(f"fan-in-{n}", f"{n} workers", "fan_in", n) for n in (2, 8, 32))
# Of the first one's throughput, and over PyTorch's.
FAN_IN_TARGETS = (0.5, 10)


def peak(title: str) -> Workload:
    return Workload("peak", title, "peak_memory", 0, Unit.BYTES)


TRANSFER = Workload("transfer", "16 B round trips during 1 GiB", "during_transfer", 2**30)
# One job, in this order, since a peak never falls.
GROWING = (
    peak("after start-up"),
    Workload("burst", "", "burst", 256),
    peak("after bursts of small calls"),
    echo(64, "MiB"),
    peak("after round trips of 64 MiB"),
    TRANSFER,
    peak("after a call with 1 GiB"),
)

# The least ratios that are wanted, by workload and set-up. Only ours encrypts on TCP.
TARGETS = {
    "echo-16B": {"host": 200, "tcp": 25},
    "burst": {"host": 120, "tcp": 30},
    "echo-1MiB": {"host": 3, "tcp": 1.1},
    "echo-64MiB": {"host": 4, "tcp": 1.2},
    "remote": {"host": 50, "tcp": 20},
    "backward-1": {"host": 20, "tcp": 12},
    "cartpole": {"host": 30},
    "cartpole-graphs": {"host": None},
}

# The rows of the first table, which sets each beside the fastest peer.
OVERVIEW = {
    "host": ("echo-16B", "echo-1MiB", "echo-64MiB", "burst", "remote", "backward-1"),
    "tcp": ("echo-16B", "echo-1MiB", "echo-16MiB", "echo-64MiB"),
}

# For tensorcall alone, in a table of its own.
MEMORY = Workload("memory", "Resident memory after", "context_memory", 100_000, Unit.BYTES)

# Likewise. Each runs at its size and at ten times that, and may then cost this many times as much.
GROWTH = (
    Workload("growth-contexts", "Closing open contexts", "close_contexts", 1_000),
    Workload("growth-methods", "Queued methods that each make a call", "nested_methods", 3_000),
    Workload("growth-chain", "A chain of `remote` calls that each fetch", "remote_chain", 300),
)
GROWTH_LIMIT = 15

ON_HOST = (Contender("tensorcall", Library.TENSORCALL),)
PROCESS_GROUP = Contender(
    "ProcessGroup",
    Library.TENSORCALL,
    environment={"TENSORCALL_BACKEND": "process_group", "TENSORCALL_SAME_HOST_SHORTCUTS": "0"},
)
ON_TCP = (
    Contender(
        "tensorcall", Library.TENSORCALL, environment={"TENSORCALL_SAME_HOST_SHORTCUTS": "0"}
    ),
)


def pytorch(*flags: str) -> Contender:
    return Contender("PyTorch", Library.PYTORCH, flags)


def floor(name: str, variant: str) -> Contender:
    return Contender(name, Library.FLOOR, ("--variant", variant))


def ray(name: str, *flags: str) -> Contender:
    return Contender(name, Library.RAY, flags, {"RAY_USAGE_STATS_ENABLED": "0"})


def ucx(transports: str) -> Contender:
    return Contender("UCX, active messages", Library.UCX, environment={"UCX_TLS": transports})


# These move bare bytes, so they are no peers.
FLOORS = (Library.FLOOR, Library.UCX)
ON_HOST_BESIDE = (
    floor("memcpy", "memcpy"),
    ucx("sm,self"),
    ray("Ray, an actor"),
    ray("Ray, a compiled graph", "--compiled"),
    Contender("Monarch", Library.MONARCH),
)
GRPC = Contender("gRPC C++", Library.GRPC)
SOCKETS = (
    floor("socket, spinning", "spinning-socket"),
    floor("socket, blocking", "blocking-socket"),
)

SETUPS = (
    Setup("host", "One host, default options", ON_HOST, pytorch(), ON_HOST_BESIDE),
    Setup(
        "tcp",
        "TCP only",
        (*ON_TCP, PROCESS_GROUP),
        pytorch("--tcp-only"),
        (*SOCKETS, ucx("tcp"), GRPC),
    ),
    Setup("host-script", "One host, TorchScript", ON_HOST, pytorch("--torchscript")),
    Setup("tcp-script", "TCP only, TorchScript", ON_TCP, pytorch("--tcp-only", "--torchscript")),
)
DEFAULT_SETUPS = ("host", "tcp")

# torch_worker.py on both sides, under `python -m tensorcall` and as it is.
PYTHON_TARGETS = {
    "python-echo-16B": {"host": 12, "tcp": 8},
    "python-echo-64MiB": {"host": 4, "tcp": None},
    "python-burst": {"host": 5, "tcp": None},
    "python-remote": {"host": 8, "tcp": None},
    "python-backward-1": {"host": 5, "tcp": None},
}
PYTHON_WORKLOADS = tuple(
    replace(workload, name=name)
    for workload in WORKLOADS
    if (name := f"python-{workload.name}") in PYTHON_TARGETS
)


def in_python(setup: Setup) -> Setup:
    ours = replace(setup.ours[0], name="tensorcall in Python", library=Library.TENSORCALL_PYTHON)
    return replace(setup, ours=(ours,), references=())
