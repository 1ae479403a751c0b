"""The benchmark's work on Ray, which starts its other processes itself.

Its tensors are NumPy's arrays, which Ray's object store hands out without a copy.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
import ray
from ray.dag import InputNode
from timing import Budget, measure, print_samples, repeat, time_each
from torch_flags import worker_parser

T = TypeVar("T")

RECEIVERS = 4
WARM_UP_SECONDS = 2.5
STORE_BYTES = 600 * 2**20


@ray.remote(num_cpus=0)
class Server:
    def echo(self, array: np.ndarray) -> np.ndarray:
        return array

    def last_element(self, array: np.ndarray) -> float:
        return float(array[-1])

    def count_to(self, end: int) -> Iterator[int]:
        yield from (number for number in range(1, end + 1))  # Ray needs `send`.


def array_of(size: int) -> np.ndarray:
    return np.random.default_rng(1).random(size // 4, np.float32)


def measure_warm(
    budget: Budget, operation: Callable[[], T], is_right: Callable[[T], bool]
) -> list[float]:
    """A large object takes five times as long until the store's pages have all been touched."""
    repeat(Budget(WARM_UP_SECONDS, min_samples=1), operation)
    return measure(budget, operation, is_right)


def round_trip(size: int, budget: Budget) -> list[float]:
    server, array = Server.remote(), array_of(size)
    return measure_warm(
        budget, lambda: ray.get(server.echo.remote(array)), partial(np.array_equal, array)
    )


def compiled_round_trip(size: int, budget: Budget) -> list[float]:
    server, array = Server.remote(), array_of(size)
    with InputNode() as given:
        graph = server.echo.bind(given).experimental_compile(_buffer_size_bytes=size + 2**20)
    samples = measure_warm(
        budget, lambda: ray.get(graph.execute(array)), partial(np.array_equal, array)
    )
    graph.teardown(kill_actors=True)
    return samples


def broadcast(size: int, budget: Budget) -> list[float]:
    servers, array = [Server.remote() for _ in range(RECEIVERS)], array_of(size)

    def send() -> list[float]:
        stored = ray.put(array)
        return ray.get([server.last_element.remote(stored) for server in servers])

    return measure_warm(budget, send, lambda results: results == [array[-1]] * RECEIVERS)


def values_by_stream(values: int, _: Budget) -> list[float]:
    server = Server.remote()
    return time_each(values, lambda count: sum(map(ray.get, server.count_to.remote(count))))


def main() -> None:
    parser = worker_parser(__doc__)
    parser.add_argument("--compiled", action="store_true", help="echo through a compiled graph")
    args = parser.parse_args()
    kinds = {kind.__name__: kind for kind in (broadcast, values_by_stream)}
    kinds["round_trip"] = compiled_round_trip if args.compiled else round_trip
    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=STORE_BYTES,
    )
    print_samples(args, kinds)
    ray.shutdown()


if __name__ == "__main__":
    main()
