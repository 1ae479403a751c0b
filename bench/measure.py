"""Runs the processes that take the samples."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from plan import Contender, Library, Workload

HERE = Path(__file__).resolve().parent
RAY_PYTHON = HERE.parent / ".deps/ray/bin/python"
MONARCH_PYTHON = HERE.parent / ".deps/monarch/bin/python"
# Each of these starts whatever other processes it needs.
SELF_CONTAINED = (
    *(Library.GRPC, Library.FLOOR, Library.UCX),
    *(Library.RAY, Library.MONARCH, Library.CARTPOLE_ALONE),
)
WORLD_SIZE = 2
MIN_SAMPLES = 7
GRACE_SECONDS = 120

Samples = list[float]


class BenchmarkError(Exception):
    pass


def environment_of(contender: Contender) -> dict[str, str]:
    # A setting left in the user's shell must not pass for a default.
    ignored = ("TENSORCALL_", "TP_", "RANK", "WORLD_SIZE", "MASTER_")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(ignored)},
        **contender.environment,
        "OMP_NUM_THREADS": "1",
        "TP_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def worker_environment(
    contender: Contender, rank: int, world_size: int = WORLD_SIZE
) -> dict[str, str]:
    return {**environment_of(contender), "RANK": str(rank), "WORLD_SIZE": str(world_size)}


def without_network(python: Path | str, script: str) -> list[str]:
    """The script gets a network of its own with no route out, and its children end with it."""
    return [
        *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
        *("sh", "-c", 'ip link set lo up && "$@"', "sh", str(python), str(HERE / script)),
    ]


def obstacle_to(library: Library, bin_dir: Path) -> str | None:
    """Says why an optional contender cannot run."""
    in_python = (Library.TENSORCALL_PYTHON, Library.PYTHON_TO_PYTHON, Library.PYTHON_TO_CPP)
    if library in in_python and not importlib.util.find_spec("tensorcall"):
        return "the Python package is not built"
    needs = {
        Library.GRPC: bin_dir / "bench_grpc",
        Library.CARTPOLE: bin_dir / "rl_cartpole",
        Library.RAY: RAY_PYTHON,
        Library.MONARCH: MONARCH_PYTHON,
        Library.UCX: "ucx_perftest",
    }.get(library)
    return f"{needs} is missing" if needs and not shutil.which(needs) else None


def program_of(library: Library, bin_dir: Path, rank: int = 0) -> list[str]:
    in_python = [sys.executable, str(HERE / "python_worker.py")]
    return {
        Library.PYTHON_TO_PYTHON: in_python,
        Library.PYTHON_TO_CPP: [str(bin_dir / "bench_worker")] if rank else in_python,
        Library.RAY: without_network(RAY_PYTHON, "ray_worker.py"),
        Library.MONARCH: without_network(MONARCH_PYTHON, "monarch_worker.py"),
        Library.UCX: without_network(sys.executable, "ucx_worker.py"),
        Library.CARTPOLE_ALONE: [str(bin_dir / "bench_cartpole_alone")],
        Library.TENSORCALL: [str(bin_dir / "bench_worker")],
        Library.TENSORCALL_PYTHON: [
            sys.executable,
            "-m",
            "tensorcall",
            str(HERE / "torch_worker.py"),
        ],
        Library.PYTORCH: [sys.executable, str(HERE / "torch_worker.py")],
        Library.GRPC: [str(bin_dir / "bench_grpc")],
        Library.FLOOR: [str(bin_dir / "bench_floors")],
        Library.TENSORCALL_DDP: [str(bin_dir / "bench_data_parallel")],
        Library.PYTORCH_DDP: [sys.executable, str(HERE / "torch_data_parallel.py")],
    }[library]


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
    contender: Contender,
    workloads: Sequence[Workload],
    bin_dir: Path,
    seconds: float,
    flags: Sequence[str] = (),
    world_size: int = WORLD_SIZE,
) -> dict[Workload, Samples]:
    """Starts fresh workers, and has them run each workload once."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorcall-bench-")))
        command = [*contender.flags, *flags]
        # A file, because PyTorch's TCP store listens on every interface.
        command += ["--init-method", f"file://{folder}/store"]
        processes = WORLD_SIZE
        if contender.library in SELF_CONTAINED:
            processes = 1
        elif world_size > WORLD_SIZE:
            processes = 1  # Loading libtorch once saves most of a large job's time and memory.
            command += ["--fork", str(world_size)]
        command += ["--seconds", str(seconds), "--min-samples", str(MIN_SAMPLES)]
        for workload in workloads:
            command += ["--task", workload.kind, str(workload.size)]

        output = stack.enter_context((folder / "output").open("wb"))
        log = stack.enter_context((folder / "log").open("wb"))
        workers = []
        for rank in range(processes):
            environment = worker_environment(contender, rank, world_size)
            program = program_of(contender.library, bin_dir, rank)
            worker = subprocess.Popen(
                [*program, *command], env=environment, stdout=output, stderr=log
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)

        if problem := wait_for_all(workers, GRACE_SECONDS + 2 * seconds * len(workloads)):
            raise BenchmarkError(f"{contender.name}: {problem}\n{(folder / 'log').read_text()}")
        lines = (folder / "output").read_text().splitlines()
        return dict(zip(workloads, map(json.loads, lines), strict=True))


def run_cartpole(
    contender: Contender, workload: Workload, bin_dir: Path, policy: Path | None = None
) -> Samples:
    """One sample: the seconds a step over a whole run of the example, which saves its policy."""
    command = [str(bin_dir / "rl_cartpole")]
    command += ["--save", str(policy)] if policy else []
    command += ["--graph-per-step"] if workload.size else []
    try:
        result = subprocess.run(
            command,
            env=environment_of(contender),
            capture_output=True,
            text=True,
            timeout=GRACE_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BenchmarkError(f"rl_cartpole: {error}") from error
    rate = re.search(r"([\d,]+) steps a second", result.stdout)
    if result.returncode != 0 or not rate:
        raise BenchmarkError(f"rl_cartpole failed\n{result.stdout}{result.stderr}")
    return [1 / int(rate[1].replace(",", ""))]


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
