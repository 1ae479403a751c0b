"""Times tensorcall beside torch.distributed.rpc. docs/performance.md describes the method."""

import argparse
import math
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import report
from measure import BenchmarkError, run_job, time_compilation
from plan import DEFAULT_SETUPS, MEMORY, ON_HOST, SETUPS, WORKLOADS, Setup, Workload

COMPILE = "compile"


def selection(names: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        patterns = text.split(",")
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {', '.join(names)}")
        return [name for name in names if any(fnmatchcase(name, p) for p in patterns)]

    return parse


def positive[T: (int, float)](kind: type[T]) -> Callable[[str], T]:
    def number(text: str) -> T:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be a number above 0, not {text}")
        return value

    return number


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder with bench_worker")
    for flag, names, default in (
        ("--workloads", [*(workload.name for workload in WORKLOADS), MEMORY.name, COMPILE], "*"),
        ("--setups", [setup.name for setup in SETUPS], ",".join(DEFAULT_SETUPS)),
    ):
        parser.add_argument(
            flag,
            type=selection(names),
            default=default,
            metavar="A,B",
            help=f"names or patterns among {', '.join(names)} (default: {default})",
        )
    parser.add_argument(
        "--rounds", type=positive(int), default=3, help="runs of each library (default: 3)"
    )
    parser.add_argument(
        "--seconds", type=positive(float), default=0.4, help="per workload and run (default: 0.4)"
    )
    flags = parser.parse_args()
    if not (flags.bin / "bench_worker").is_file():
        parser.error(f"{flags.bin} has no bench_worker; build the target 'bench'")
    return flags


def compare(setup: Setup, workloads: Sequence[Workload], flags: argparse.Namespace) -> str:
    results: report.Results = defaultdict(list)
    for round_number in range(1, flags.rounds + 1):
        # One library at a time: idle PyTorch workers spin, and would slow the other down.
        for contender in setup.contenders:
            show_status(f"{setup.title}: {contender.name}, round {round_number} of {flags.rounds}")
            job = run_job(contender, workloads, flags.bin.resolve(), flags.seconds)
            for workload, samples in job.items():
                results[contender, workload].append(samples)
    return report.comparison(setup, workloads, results)


def show_status(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def show(paragraph: str) -> None:
    show_status("")
    print(paragraph, end="\n\n", flush=True)


def main() -> None:
    flags = parse_flags()
    workloads = [workload for workload in WORKLOADS if workload.name in flags.workloads]
    show(report.machine())
    if workloads:
        tables = []
        for setup in (setup for setup in SETUPS if setup.name in flags.setups):
            tables.append(compare(setup, workloads, flags))
            show(tables[-1])
        notes = ["Times are medians. A ratio is PyTorch's time, Python included, over ours."]
        if any("*" in table for table in tables):
            notes.append(report.FEW_SAMPLES_NOTE)
        show("\n".join(notes))
    if MEMORY.name in flags.workloads:
        show_status("Opening contexts")
        job = run_job(ON_HOST[0], [MEMORY], flags.bin.resolve(), flags.seconds)
        show(report.memory(MEMORY, job[MEMORY]))
    if COMPILE in flags.workloads:
        show_status("Compiling")
        build_dir = flags.bin.resolve().parent
        show(report.compilation([time_compilation(build_dir) for _ in range(flags.rounds)]))


if __name__ == "__main__":
    # Unwinding is what stops the workers.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        main()
    except BenchmarkError as error:
        show_status("")
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
