"""One rank of the benchmark on torch.distributed.rpc. It mirrors worker.cpp, task for task."""

import argparse
import json
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed import autograd, rpc

SERVER = 1


def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def increment(number: int) -> int:
    return number + 1


def negate(tensor: torch.Tensor) -> torch.Tensor:
    return -tensor


def cpu_seconds() -> float:
    return time.process_time()


def compile_handlers() -> None:
    """TorchScript handlers skip pickle, and run without the callee's interpreter lock."""
    global echo, increment, negate
    echo, increment, negate = map(torch.jit.script, (echo, increment, negate))


class Budget(NamedTuple):
    seconds: float
    min_samples: int


def repeat(budget: Budget, operation: Callable[[], object]) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + budget.seconds
    while len(samples) < budget.min_samples or time.perf_counter() < deadline:
        start = time.perf_counter()
        result = operation()
        samples.append(time.perf_counter() - start)
        del result
    return samples


def measure[T](
    budget: Budget, operation: Callable[[], T], is_right: Callable[[T], bool]
) -> list[float]:
    if not is_right(operation()):
        raise RuntimeError("a call gave the wrong result")
    repeat(Budget(budget.seconds / 4, min_samples=2), operation)
    return repeat(budget, operation)


def tensor_of(size: int) -> torch.Tensor:
    return torch.rand(size // torch.float32.itemsize)


def round_trip(size: int, budget: Budget) -> list[float]:
    tensor = tensor_of(size)
    return measure(budget, lambda: rpc.rpc_sync(SERVER, echo, (tensor,)), tensor.equal)


def remote_then_fetch(size: int, budget: Budget) -> list[float]:
    tensor = tensor_of(size)
    return measure(budget, lambda: rpc.remote(SERVER, echo, (tensor,)).to_here(), tensor.equal)


def burst(calls: int, budget: Budget) -> list[float]:
    def send_all() -> list[int]:
        futures = [rpc.rpc_async(SERVER, increment, (number,)) for number in range(calls)]
        return torch.futures.wait_all(futures)

    return measure(budget, send_all, lambda results: results[-1] == calls)


def backward(calls: int, budget: Budget) -> list[float]:
    leaf = tensor_of(16).requires_grad_()

    def step() -> torch.Tensor:
        with autograd.context() as context:
            tensor = leaf
            for _ in range(calls):
                tensor = rpc.rpc_sync(SERVER, negate, (tensor,))
            autograd.backward(context, [tensor.sum()])
            return autograd.get_gradients(context)[leaf]

    return measure(budget, step, lambda gradient: bool(gradient.eq((-1) ** calls).all()))


def idle(milliseconds: int, _budget: Budget) -> list[float]:
    def used() -> float:
        return rpc.rpc_sync(SERVER, cpu_seconds) + cpu_seconds()

    used()
    before = used()
    start = time.perf_counter()
    time.sleep(milliseconds / 1000)
    after = used()
    return [(after - before) / 2 / (time.perf_counter() - start)]


KINDS = {kind.__name__: kind for kind in (round_trip, remote_then_fetch, burst, backward, idle)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--init-method", required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--min-samples", type=int, required=True)
    parser.add_argument("--task", nargs=2, action="append", default=[], metavar=("KIND", "SIZE"))
    parser.add_argument("--tcp-only", action="store_true")
    parser.add_argument("--torchscript", action="store_true")
    args = parser.parse_args()

    if args.torchscript:
        compile_handlers()
    torch.set_num_threads(1)
    routes = {"_transports": ["uv"], "_channels": ["basic"]} if args.tcp_only else {}
    rank = int(os.environ["RANK"])
    rpc.init_rpc(
        f"worker{rank}",
        rank=rank,
        world_size=int(os.environ["WORLD_SIZE"]),
        rpc_backend_options=rpc.TensorPipeRpcBackendOptions(init_method=args.init_method, **routes),
    )
    if rank == 0:
        budget = Budget(args.seconds, args.min_samples)
        for kind, size in args.task:
            print(json.dumps(KINDS[kind](int(size), budget)), flush=True)
    rpc.shutdown()


if __name__ == "__main__":
    main()
