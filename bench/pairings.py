"""The rows that each have a peer of their own."""

from collections.abc import Sequence
from typing import NamedTuple

import plan
import report
from plan import Contender, Library, Workload, echo


class Row(NamedTuple):
    """The first of `sides` is ours."""

    name: str
    title: str
    sides: dict[Contender, Workload]
    target: float
    world_size: int = 2


class Table(NamedTuple):
    """A ratio is the peer's time over ours, or in a table of bounds our time over the peer's."""

    name: str
    title: str
    rows: tuple[Row, ...]
    has_bounds: bool = False


def task(kind: str, size: int) -> Workload:
    return Workload(kind, "", kind, size)


def in_clear(workload: Workload) -> Row:
    settings = {"TENSORCALL_SAME_HOST_SHORTCUTS": "0", "TENSORCALL_ENCRYPT": "0"}
    ours = Contender("in clear", Library.TENSORCALL, environment=settings)
    socket = plan.floor("a spinning socket", "spinning-socket")
    name = workload.name.replace("echo", "clear")
    return Row(name, f"{workload.title}, TCP in clear", {ours: workload, socket: workload}, 1.25)


OURS = plan.ON_HOST[0]
IN_PYTHON = Contender("a Python function", Library.PYTHON_TO_PYTHON)
LARGE = echo(64, "MiB")

BROADCAST = Row(
    "broadcast",
    "64 MiB to 4 workers",
    dict.fromkeys((OURS, plan.ray("Ray's object store")), task("broadcast", LARGE.size)),
    1.2,
    world_size=5,
)

COORDINATION = Table(
    "coordination",
    "One host, default options",
    (
        BROADCAST,
        Row(
            "stream",
            "a value of a C++ stream",
            {
                OURS: task("values_by_stream", 1_000_000),
                Contender("a call in a burst", Library.TENSORCALL): task(
                    "values_by_burst", 1_000_000
                ),
            },
            1,
        ),
        Row(
            "stream-python",
            "a value of a Python stream",
            {
                IN_PYTHON: task("values_by_stream", 100_000),
                plan.ray("a Ray generator"): task("values_by_stream", 5_000),
            },
            20,
        ),
        Row(
            "python-to-cpp",
            "Python calls a C++ function",
            {
                Contender("C++", Library.PYTHON_TO_CPP): task("round_trip_by_name", 16),
                IN_PYTHON: echo(16, "B"),
            },
            1,
        ),
    ),
)

BOUNDS = Table(
    "bounds",
    "Beside the least that it could take",
    (
        in_clear(echo(256, "KiB")),
        *(in_clear(echo(size, "MiB")) for size in (1, 4, 16, 64)),
        Row(
            "async-64MiB",
            "`rpc_async` of 64 MiB, one host",
            {
                OURS: task("async_round_trip", LARGE.size),
                Contender("`rpc_sync`", Library.TENSORCALL): LARGE,
            },
            1.25,
        ),
        Row(
            "cartpole-compute",
            "a step of `rl_cartpole`",
            dict.fromkeys(
                (
                    Contender("rl_cartpole", Library.CARTPOLE),
                    Contender("its compute alone", Library.CARTPOLE_ALONE),
                ),
                plan.CARTPOLE[0],
            ),
            1.3,
        ),
    ),
    has_bounds=True,
)

TABLES = (COORDINATION, BOUNDS)


def times_of(row: Row, results: report.Results) -> list[float]:
    return [report.typical(results[side]) for side in row.sides.items() if side in results]


def markdown(table: Table, measured: Sequence[tuple[Row, report.Results]]) -> str:
    last = ["ours over it", "at most"] if table.has_bounds else ["ratio", "target"]
    lines = [[table.title, "time", "beside", "time", *last]]
    for row, results in measured:
        ours, *peers = times_of(row, results)
        line = [row.title, report.duration(ours), "", "", "", ""]
        if peers:
            ratio = ours / peers[0] if table.has_bounds else peers[0] / ours
            line[2:] = [
                list(row.sides)[1].name,
                report.duration(peers[0]),
                report.three_digits(ratio),
                report.verdict(ratio, row.target, is_bound=table.has_bounds),
            ]
        lines.append(line)
    return report.table(lines)
