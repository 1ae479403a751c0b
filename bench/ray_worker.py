"""The benchmark's work on Ray, which starts its other processes itself."""

import json
from collections.abc import Iterator

import ray
from timing import Budget, time_each
from torch_flags import worker_parser


@ray.remote
class Server:
    def count_to(self, end: int) -> Iterator[int]:
        yield from (number for number in range(1, end + 1))  # Ray needs `send`.


def values_by_stream(values: int, _: Budget) -> list[float]:
    server = Server.remote()
    return time_each(values, lambda count: sum(map(ray.get, server.count_to.remote(count))))


def main() -> None:
    args = worker_parser(__doc__).parse_args()
    kinds = {kind.__name__: kind for kind in (values_by_stream,)}
    ray.init(
        address="local", _node_ip_address="127.0.0.1", include_dashboard=False, log_to_driver=False
    )
    for kind, size in args.task:
        print(
            json.dumps(kinds[kind](int(size), Budget(args.seconds, args.min_samples))), flush=True
        )
    ray.shutdown()


if __name__ == "__main__":
    main()
