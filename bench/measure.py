"""Runs the processes that take the samples."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from plan import Contender, Library, Workload

HERE = Path(__file__).resolve().parent
WORLD_SIZE = 2
MIN_SAMPLES = 7
GRACE_SECONDS = 120

Samples = list[float]


class BenchmarkError(Exception):
    pass


def worker_environment(contender: Contender, rank: int) -> dict[str, str]:
    # A setting left in the user's shell must not pass for a default.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TENSORCALL_", "TP_"))}
    return {
        **inherited,
        **contender.environment,
        "RANK": str(rank),
        "WORLD_SIZE": str(WORLD_SIZE),
        "OMP_NUM_THREADS": "1",
        "TP_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def wait_for_all(workers: Sequence[subprocess.Popen[bytes]], seconds: float) -> str | None:
    """Returns what went wrong, as soon as something does."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        codes = [worker.poll() for worker in workers]
        for rank, code in enumerate(codes):
            if code:
                return f"rank {rank} ended with status {code}"
        if None not in codes:
            return None
        time.sleep(0.1)
    return f"the workers were still running after {seconds:.0f} s"


def run_job(
    contender: Contender, workloads: Sequence[Workload], bin_dir: Path, seconds: float
) -> dict[Workload, Samples]:
    """Starts fresh workers, and has them run each workload once."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorcall-bench-")))
        program = {
            Library.TENSORCALL: [str(bin_dir / "bench_worker")],
            Library.PYTORCH: [sys.executable, str(HERE / "torch_worker.py")],
        }[contender.library]
        # A file, because PyTorch's TCP store listens on every interface.
        command = [*program, *contender.flags, "--init-method", f"file://{folder}/store"]
        command += ["--seconds", str(seconds), "--min-samples", str(MIN_SAMPLES)]
        for workload in workloads:
            command += ["--task", workload.kind, str(workload.size)]

        output = stack.enter_context((folder / "output").open("wb"))
        log = stack.enter_context((folder / "log").open("wb"))
        workers = []
        for rank in range(WORLD_SIZE):
            environment = worker_environment(contender, rank)
            worker = subprocess.Popen(command, env=environment, stdout=output, stderr=log)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)

        if problem := wait_for_all(workers, GRACE_SECONDS + 2 * seconds * len(workloads)):
            raise BenchmarkError(f"{contender.name}: {problem}\n{(folder / 'log').read_text()}")
        lines = (folder / "output").read_text().splitlines()
        return dict(zip(workloads, map(json.loads, lines), strict=True))


def time_compilation(build_dir: Path) -> float:
    """Compiles one_call.cpp as the build does, without the compiler cache."""
    database = build_dir / "compile_commands.json"
    entries = json.loads(database.read_text()) if database.exists() else []
    entry = next((e for e in entries if Path(e["file"]).resolve() == HERE / "one_call.cpp"), None)
    if entry is None:
        raise BenchmarkError(f"{database} has no command for one_call.cpp")
    command = shlex.split(entry["command"])
    with tempfile.TemporaryDirectory(prefix="tensorcall-bench-") as folder:
        command[command.index("-o") + 1] = f"{folder}/one_call.o"
        start = time.perf_counter()
        result = subprocess.run(
            command, cwd=entry["directory"], env={**os.environ, "CCACHE_DISABLE": "1"}, check=False
        )
        seconds = time.perf_counter() - start
    if result.returncode != 0:
        raise BenchmarkError("one_call.cpp did not compile")
    return seconds
