"""The benchmark's round trips as UCX's active messages, timed by its own ucx_perftest."""

import csv
import subprocess
from pathlib import Path

from timing import Budget, print_samples
from torch_flags import worker_parser

TCP_LISTEN = "0A"


def has_listener() -> bool:
    """This program has a network of its own, so any listener is its server's."""
    sockets = Path("/proc/net/tcp").read_text().splitlines()[1:]
    return any(line.split()[3] == TCP_LISTEN for line in sockets)


def round_trip(size: int, budget: Budget) -> list[float]:
    """Returns one sample, which is the median."""
    rough_seconds = 10e-6 + size / 2e9
    count = max(budget.min_samples, int(budget.seconds / rough_seconds))
    flags = f"-t ucp_am_lat -s {size} -n {count} -w {count // 4 + 2} -f -v".split()
    with subprocess.Popen(["ucx_perftest"], stdout=subprocess.DEVNULL) as server:
        while server.poll() is None and not has_listener():
            pass
        output = subprocess.check_output(["ucx_perftest", "127.0.0.1", *flags], text=True)
    (result,) = csv.DictReader(output.splitlines())
    return [2e-6 * float(result["50.0_percentile_lat"])]  # It gives one way, in microseconds.


if __name__ == "__main__":
    print_samples(worker_parser(__doc__).parse_args(), {"round_trip": round_trip})
