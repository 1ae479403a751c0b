"""The benchmark's round trips on Monarch, with NumPy's arrays for tensors."""

from functools import partial

import numpy as np
from monarch.actor import Actor, endpoint, this_host
from timing import Budget, measure, print_samples
from torch_flags import worker_parser


class Server(Actor):
    @endpoint
    def echo(self, array: np.ndarray) -> np.ndarray:
        return array


def main() -> None:
    args = worker_parser(__doc__).parse_args()
    processes = this_host().spawn_procs(per_host={"cpus": 1})
    server = processes.spawn("server", Server)

    def round_trip(size: int, budget: Budget) -> list[float]:
        array = np.random.default_rng(1).random(size // 4, np.float32)
        return measure(
            budget, lambda: server.echo.call_one(array).get(), partial(np.array_equal, array)
        )

    print_samples(args, {"round_trip": round_trip})
    processes.stop().get()


if __name__ == "__main__":
    main()
