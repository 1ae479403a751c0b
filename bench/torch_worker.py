"""One rank of the benchmark on torch.distributed.rpc. It mirrors worker.cpp, task for task."""

import argparse
import ctypes
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch_cartpole
from timing import Budget, measure, print_samples
from torch.distributed import autograd, rpc
from torch_flags import worker_parser

SERVER = 1
PR_SET_PDEATHSIG = 1


def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def increment(number: int) -> int:
    return number + 1


def negate(tensor: torch.Tensor) -> torch.Tensor:
    return -tensor


def count_elements(tensor: torch.Tensor) -> int:
    return tensor.numel()


def peak_bytes() -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].removesuffix("kB"))


def cpu_seconds() -> float:
    return time.process_time()


def compile_handlers() -> None:
    """TorchScript handlers skip pickle, and run without the callee's interpreter lock."""
    global echo, increment, negate
    echo, increment, negate = map(torch.jit.script, (echo, increment, negate))


def tensor_of(size: int) -> torch.Tensor:
    return torch.rand(size // torch.float32.itemsize)


def round_trip(size: int, budget: Budget) -> list[float]:
    tensor = tensor_of(size)
    return measure(budget, lambda: rpc.rpc_sync(SERVER, echo, (tensor,)), tensor.equal)


def round_trip_on(device: torch.device, size: int, budget: Budget) -> list[float]:
    tensor = tensor_of(size).to(device)
    stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)

    def call() -> torch.Tensor:
        result = rpc.rpc_sync(SERVER, echo, (tensor,))
        if stream is not None:
            stream.synchronize()  # The call returns once the copy is queued.
        return result

    return measure(budget, call, lambda result: result.device == device and result.equal(tensor))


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


def peak_memory(_size: int, _budget: Budget) -> list[float]:
    return [peak_bytes(), rpc.rpc_sync(SERVER, peak_bytes)]


def during_transfer(size: int, _budget: Budget) -> list[float]:
    small = tensor_of(16)
    large = torch.ones(size // torch.float32.itemsize)
    rpc.rpc_sync(SERVER, echo, (tensor_of(2**20),))

    samples: list[float] = []
    began = time.perf_counter()
    transfer = rpc.rpc_async(SERVER, count_elements, (large,))
    while not samples or not transfer.done():
        start = time.perf_counter()
        rpc.rpc_sync(SERVER, echo, (small,))
        samples.append(time.perf_counter() - start)
    whole = time.perf_counter() - began
    if transfer.wait() != large.numel():
        raise RuntimeError("the large call gave the wrong result")
    return [whole, *samples]


def call_between(opens: float, closes: float) -> list[float] | None:
    tensor = tensor_of(16)
    if not rpc.rpc_sync(SERVER, echo, (tensor,)).equal(tensor):
        raise RuntimeError("a call gave the wrong result")
    start = time.monotonic()
    if start >= opens:
        return None
    samples = []
    while start < closes:
        rpc.rpc_sync(SERVER, echo, (tensor,))
        end = time.monotonic()
        if opens <= end < closes:
            samples.append(end - start)
        start = end
    return samples


def fan_in(callers: int, budget: Budget) -> list[float]:
    def window(opens: float, closes: float) -> list[list[float] | None]:
        ranks = (rank for rank in range(callers + 1) if rank != SERVER)
        futures = [rpc.rpc_async(rank, call_between, (opens, closes)) for rank in ranks]
        return torch.futures.wait_all(futures)

    window(0, 0)
    patience = 1
    while True:
        opens = time.monotonic() + patience * budget.seconds / 4
        parts = window(opens, opens + budget.seconds)
        if None not in parts:
            times = [sample for part in parts for sample in part]
            return [len(times) / budget.seconds, *times]
        patience *= 2


def work(args: argparse.Namespace, rank: int) -> None:
    def cartpole(graph_per_step: int, budget: Budget) -> list[float]:
        return torch_cartpole.time_steps(args.policy, bool(graph_per_step), budget.seconds)

    def device_round_trip(size: int, budget: Budget) -> list[float]:
        return round_trip_on(args.device, size, budget)

    timed = (round_trip, remote_then_fetch, burst, backward, during_transfer, fan_in, cartpole)
    kinds = {kind.__name__: kind for kind in (*timed, device_round_trip, idle, peak_memory)}

    torch.set_num_threads(1)
    routes = {"_transports": ["uv"], "_channels": ["basic"]} if args.tcp_only else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=args.init_method, **routes)
    if args.device.type != "cpu" and rank != SERVER:
        options.set_device_map(f"worker{SERVER}", {args.device: args.device})
    rpc.init_rpc(
        f"worker{rank}",
        rank=rank,
        world_size=int(os.environ["WORLD_SIZE"]),
        rpc_backend_options=options,
    )
    if rank == 0:
        print_samples(args, kinds)
    rpc.shutdown()


def work_while_parent_lives(args: argparse.Namespace, rank: int, parent: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == parent:
        work(args, rank)


def main() -> None:
    parser = worker_parser(__doc__)
    parser.add_argument("--fork", type=int, default=0, help="be rank 0 of this many")
    parser.add_argument("--policy", type=Path, help="CartPole's first weights")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tcp-only", action="store_true")
    parser.add_argument("--torchscript", action="store_true")
    args = parser.parse_args()

    if args.torchscript:
        compile_handlers()
    forking = multiprocessing.get_context("fork")
    others = [
        forking.Process(target=work_while_parent_lives, args=(args, rank, os.getpid()), daemon=True)
        for rank in range(1, args.fork)
    ]
    for other in others:
        other.start()
    work(args, int(os.environ["RANK"]))
    for other in others:
        other.join()
        if other.exitcode:
            sys.exit(f"a forked process ended with status {other.exitcode}")


if __name__ == "__main__":
    main()
