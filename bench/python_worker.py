"""One rank of the benchmark, for what the Python package has beyond torch's RPC."""

import os
from collections.abc import Callable, Iterator

import torch
from timing import Budget, measure, print_samples, time_each
from torch_flags import worker_parser

from tensorcall import rpc

SERVER = 1


def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def count_to(end: int) -> Iterator[int]:
    yield from range(1, end + 1)


def values_by_stream(values: int, _: Budget) -> list[float]:
    return time_each(values, lambda count: sum(rpc.rpc_stream(SERVER, count_to, args=(count,))))


def round_trip(
    size: int, budget: Budget, function: Callable[[torch.Tensor], torch.Tensor] | str = echo
) -> list[float]:
    tensor = torch.rand(size // 4)
    return measure(budget, lambda: rpc.rpc_sync(SERVER, function, args=(tensor,)), tensor.equal)


def round_trip_by_name(size: int, budget: Budget) -> list[float]:
    return round_trip(size, budget, "bench::echo")


def main() -> None:
    args = worker_parser(__doc__).parse_args()
    kinds = {kind.__name__: kind for kind in (values_by_stream, round_trip, round_trip_by_name)}
    rank = int(os.environ["RANK"])
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(init_method=args.init_method)
    rpc.init_rpc(
        f"worker{rank}",
        rank=rank,
        world_size=int(os.environ["WORLD_SIZE"]),
        rpc_backend_options=options,
    )
    if rank == 0:
        print_samples(args, kinds)
    rpc.shutdown()


if __name__ == "__main__":
    main()
