"""How the benchmark's Python programs take their samples. It mirrors harness.h."""

import argparse
import json
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Budget(NamedTuple):
    seconds: float
    min_samples: int


def print_samples(
    args: argparse.Namespace, kinds: Mapping[str, Callable[[int, Budget], list[float]]]
) -> None:
    """Runs each task of the flags, and prints a line of JSON with its raw samples."""
    for kind, size in args.task:
        samples = kinds[kind](int(size), Budget(args.seconds, args.min_samples))
        print(json.dumps(samples), flush=True)


def repeat(budget: Budget, operation: Callable[[], object]) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + budget.seconds
    while len(samples) < budget.min_samples or time.perf_counter() < deadline:
        start = time.perf_counter()
        result = operation()
        samples.append(time.perf_counter() - start)
        del result
    return samples


def measure(
    budget: Budget, operation: Callable[[], T], is_right: Callable[[T], bool]
) -> list[float]:
    if not is_right(operation()):
        raise RuntimeError("a call gave the wrong result")
    repeat(Budget(budget.seconds / 4, min_samples=2), operation)
    return repeat(budget, operation)


def time_each(values: int, deliver: Callable[[int], int]) -> list[float]:
    """Returns one sample, of the time for each of that many values. `deliver` returns their sum."""
    deliver(values // 10)
    start = time.perf_counter()
    if deliver(values) != values * (values + 1) // 2:
        raise RuntimeError("the values have the wrong sum")
    return [(time.perf_counter() - start) / values]
