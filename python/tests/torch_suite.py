"""Runs the CPU tests of PyTorch's own RPC suite, which ships inside torch, on tensorcall.

It fails if a test hangs or crashes, or if its outcome is not what torch_suite_failures.txt says.
The suite is imported once and each test's ranks are forks, so a test costs no import of torch.
"""

import argparse
import fnmatch
import os
import signal
import sys
import tempfile
import time
import traceback
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FAILURES = Path(__file__).with_name("torch_suite_failures.txt")
SKIPPED = 77
QUICK_STRIDE = 4


def load_tests() -> dict[str, tuple[Any, str]]:
    """Returns each test's class and method, by a label such as "RpcTest.test_add"."""
    from torch.testing._internal.distributed import rpc_utils
    from torch.testing._internal.distributed.rpc import tensorpipe_rpc_agent_test_fixture as fixture

    suites: Any = rpc_utils.GENERIC_TESTS + rpc_utils.TENSORPIPE_TESTS
    classes: Any = rpc_utils.generate_tests(
        "", fixture.TensorPipeRpcAgentTestFixture, suites, "suite"
    )
    module = sys.modules["suite"] = type(sys)("suite")  # Some tests pickle their own class.
    vars(module).update(classes)
    return {
        f"{suite.__name__}.{name}": (suite, name)
        for suite in classes.values()
        for name in unittest.defaultTestLoader.getTestCaseNames(suite)
    }


def expected_failures() -> dict[str, tuple[str, ...]]:
    """Returns the outcomes that each listed test may have."""
    lines = (line.partition("#")[0].strip() for line in FAILURES.read_text().splitlines())
    return {
        line.removesuffix("?"): ("fail", "pass") if line.endswith("?") else ("fail",)
        for line in lines
        if line
    }


def run_rank(suite: Any, name: str, rank: int, folder: Path) -> int:
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        test = suite(name)
        test.rank, test.file_name = rank, str(folder / "store")
        getattr(test, name)()
        return 0
    except unittest.SkipTest:
        return SKIPPED
    except SystemExit as stop:  # The suite skips with exit codes from 70 up.
        return SKIPPED if isinstance(stop.code, int) and stop.code >= 70 else int(bool(stop.code))
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


class Run:
    """One test, while its ranks run."""

    def __init__(self, label: str, suite: Any, name: str, seconds: float, folder: Path) -> None:
        self.label = label
        self.log = folder / "log"
        self._deadline = time.monotonic() + seconds
        self._codes: set[int] = set()
        self._running: set[int] = set()
        folder.mkdir()
        for rank in range(suite(name).world_size):
            if pid := os.fork():
                self._running.add(pid)
            else:
                os._exit(run_rank(suite, name, rank, folder))

    def outcome(self) -> str | None:
        """Returns None while the test goes on."""
        for pid in list(self._running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._running.remove(pid)
                self._codes.add(os.waitstatus_to_exitcode(status))
        if not self._codes <= {0, SKIPPED}:
            return "crash" if min(self._codes) < 0 else "fail"
        if not self._running:
            return "skip" if SKIPPED in self._codes else "pass"
        return "timeout" if time.monotonic() >= self._deadline else None

    def kill(self) -> None:
        while self._running:
            pid = self._running.pop()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def run_all(
    tests: dict[str, tuple[Any, str]], jobs: int, seconds: float
) -> Iterator[tuple[Run, str]]:
    waiting = list(reversed(tests))
    runs: list[Run] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            while waiting or runs:
                if waiting and len(runs) < jobs:
                    label = waiting.pop()
                    runs.append(Run(label, *tests[label], seconds, Path(folder, label)))
                for run in list(runs):
                    if outcome := run.outcome():
                        run.kill()
                        runs.remove(run)
                        yield run, outcome
                time.sleep(0.01)
        finally:
            for run in runs:
                run.kill()


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'RpcTest.test_rref_*'")
    parser.add_argument("--quick", action="store_true", help="run a part of those that pass")
    parser.add_argument("--stock", action="store_true", help="run torch.distributed.rpc itself")
    parser.add_argument("--jobs", type=int, default=1, help="how many tests run at once (1)")
    parser.add_argument("--seconds", type=float, default=60, help="the limit for one test (60)")
    parser.add_argument("--verbose", action="store_true", help="show expected failures' output too")
    flags = parser.parse_args()
    if flags.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {flags.jobs}")
    return flags


def main() -> int:
    flags = parse_flags()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    failures = {}
    if not flags.stock:
        import tensorcall

        tensorcall.replace_torch_rpc()
        failures = expected_failures()
    tests = load_tests()
    labels = [label for label in tests if any(fnmatch.fnmatch(label, p) for p in flags.patterns)]
    if flags.quick:
        labels = [label for label in labels if label not in failures][::QUICK_STRIDE]

    passes, surprises = 0, []
    for run, outcome in run_all(
        {label: tests[label] for label in labels}, flags.jobs, flags.seconds
    ):
        print(outcome, run.label, flush=True)
        passes += outcome == "pass"
        is_expected = outcome in ("skip", *failures.get(run.label, ["pass"]))
        if not is_expected:
            surprises.append(f"{outcome} {run.label}")
        if outcome not in ("pass", "skip") and (flags.verbose or not is_expected):
            print(run.log.read_text(errors="replace"), flush=True)
    for surprise in surprises:
        print("unexpected:", surprise)
    print(passes, "of", len(labels), "pass")
    return int(bool(surprises) or not labels)


if __name__ == "__main__":
    sys.exit(main())
