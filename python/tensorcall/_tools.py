"""The commands that the package installs. They take the flags of those in tools/."""

import argparse
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from tensorcall._core import native
from tensorcall._errors import Error


class _Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(prog=name, description=description, allow_abbrev=False)

    def add_flag(self, name: str, text: str, **options: Any) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
        self.add_argument(*spellings, help=text, **options)

    def error(self, message: str) -> NoReturn:
        if any(argument.partition("=")[0] == "--token" for argument in sys.argv):
            # The message would show the secret.
            message = "anyone on a host can read a command line, so give a token by --token-file"
        super().error(message)


def _command(body: Callable[[_Parser], int]) -> Callable[[], int]:
    @functools.wraps(body)
    def main() -> int:
        parser = _Parser(f"tensorcall-{body.__name__}", body.__doc__)
        try:
            return body(parser)
        except (Error, OSError, ValueError) as error:
            print(f"{parser.prog}: {error}", file=sys.stderr)
            return 2

    return main


@_command
def run(parser: _Parser) -> int:
    """Runs a Python script, or any other program, once for each of this host's ranks."""
    parser.add_flag("nproc-per-node", "workers on each host (1)", type=int)
    parser.add_flag("nnodes", "hosts in the job (1)", type=int)
    parser.add_flag("node-rank", "which host this is (0)", type=int)
    parser.add_flag("master-addr", "the address of host 0 (loopback)", type=str.strip)
    parser.add_flag(
        "master-port", "rank 0's port (a free one, or 29500 on several hosts)", type=int
    )
    parser.add_flag("token-file", "a file that holds the job's token", type=str.strip)
    parser.add_flag("threads-per-worker", "OMP_NUM_THREADS (the cores shared out)", type=int)
    parser.add_flag("prefix-output", "put the rank before each line", action="store_true")
    parser.add_flag(
        "grace-period", "seconds from asking workers to stop to killing (5)", type=float
    )
    parser.add_flag("elastic", "end with rank 0, and outlive the other ranks", action="store_true")
    parser.add_flag("no-python", "run even a .py file as a program", action="store_true")
    parser.add_flag("standalone", "accepted for torchrun's sake; no effect", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="PROGRAM [ARGS...]")
    flags = parser.parse_args()
    command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if command and command[0].endswith(".py") and not flags.no_python:
        command = [sys.executable, "-u", *command]
    return native.launch(command, {k: v for k, v in vars(flags).items() if v is not None})


@_command
def status(parser: _Parser) -> int:
    """Shows what the workers of a running job are doing, by default for all of yours on this host.
    Exits with 1 if a worker is lost or does not answer."""
    job = parser.add_mutually_exclusive_group()
    job.add_argument("address", nargs="?", help="tcp://host:port, file:///path or env://")
    job.add_argument("--pid", type=int, help="one of the job's workers here, or their launcher")
    parser.add_flag("token-file", "a file that holds the job's token", type=str.strip)
    parser.add_flag("timeout", "seconds that a worker has to answer (2)", type=float, default=2.0)
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--details", action="store_true", help="add each function's and peer's figures"
    )
    form.add_argument("--prometheus", action="store_true", help="print Prometheus text")
    flags = parser.parse_args()
    if flags.token_file:
        os.environ.pop("TENSORCALL_TOKEN", None)
        os.environ["TENSORCALL_TOKEN_FILE"] = flags.token_file
    text, shows_trouble = native.status(
        flags.address or "", flags.pid, flags.timeout, flags.details, flags.prometheus
    )
    print(text, end="")
    return int(shows_trouble)


@_command
def trace(parser: _Parser) -> int:
    """Merges what TENSORCALL_TRACE=FOLDER recorded into a timeline for Perfetto."""
    parser.add_argument("folder", type=str.strip, help="holds the files of all the workers")
    parser.add_argument("-o", "--output", help="the file to write (FOLDER/timeline.json)")
    parser.add_flag("job", "the id that a job's files start with (the latest job's)", default="")
    flags = parser.parse_args()
    timeline, job, workers, slices, notes = native.merge_traces(flags.folder, flags.job.strip())
    output = Path(flags.output or Path(flags.folder, "timeline.json"))
    output.write_bytes(timeline)
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    print(f"Wrote {output} (job {job}, workers: {workers}, slices: {slices})", file=sys.stderr)
    return 0
