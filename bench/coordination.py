"""The rows about streams, and about Python with C++. Each has its own peer."""

import importlib.util
from collections.abc import Sequence
from typing import NamedTuple

import report
from measure import RAY_PYTHON
from plan import Contender, Library, Workload, echo


class Row(NamedTuple):
    """The first of `sides` is ours. The ratio is the other's time over its time."""

    name: str
    title: str
    sides: dict[Contender, Workload]
    target: float

    def obstacle(self) -> str | None:
        libraries = {contender.library for contender in self.sides}
        if Library.RAY in libraries and not RAY_PYTHON.exists():
            return "Ray is not installed"
        if Library.PYTHON_TO_PYTHON in libraries and not importlib.util.find_spec("tensorcall"):
            return "the Python package is not built"
        return None


def values(kind: str, count: int) -> Workload:
    return Workload(kind, "", kind, count)


IN_PYTHON = Contender("a Python function", Library.PYTHON_TO_PYTHON)
RAY = Contender("a Ray generator", Library.RAY, environment={"RAY_USAGE_STATS_ENABLED": "0"})

ROWS = (
    Row(
        "stream",
        "a value of a C++ stream",
        {
            Contender("stream", Library.TENSORCALL): values("values_by_stream", 1_000_000),
            Contender("a call in a burst", Library.TENSORCALL): values(
                "values_by_burst", 1_000_000
            ),
        },
        1,
    ),
    Row(
        "stream-python",
        "a value of a Python stream",
        {IN_PYTHON: values("values_by_stream", 100_000), RAY: values("values_by_stream", 5_000)},
        20,
    ),
    Row(
        "python-to-cpp",
        "Python calls a C++ function",
        {
            Contender("C++", Library.PYTHON_TO_CPP): Workload("", "", "round_trip_by_name", 16),
            IN_PYTHON: echo(16, "B"),
        },
        1,
    ),
)


def table(measured: Sequence[tuple[Row, report.Results]]) -> str:
    lines = [["One host, default options", "time", "beside", "time", "ratio", "target"]]
    for row, results in measured:
        ours, *peers = (
            report.typical(results[side]) for side in row.sides.items() if side in results
        )
        line = [row.title, report.duration(ours), "", "", "", ""]
        if peers:
            ratio = peers[0] / ours
            line[2:] = [
                list(row.sides)[1].name,
                report.duration(peers[0]),
                report.three_digits(ratio),
                f"{row.target}, {'met' if ratio >= row.target else 'missed'}",
            ]
        lines.append(line)
    return report.table(lines)
