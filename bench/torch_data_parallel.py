"""One rank on PyTorch's DistributedDataParallel. It mirrors data_parallel_worker.cpp."""

import json
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch_flags import worker_parser

BATCH_SIZE = 32
CLASSES = 10

Task = tuple[nn.Module, torch.Tensor]


def perceptron(width: int, layers: int) -> Task:
    model = nn.Sequential()
    for _ in range(layers - 1):
        model.extend([nn.Linear(width, width), nn.Tanh()])
    return model.append(nn.Linear(width, CLASSES)), torch.randn(BATCH_SIZE, width)


def convolutional(channels: int) -> Task:
    model = nn.Sequential()
    for inputs in (3, channels, channels, channels):
        model.extend([nn.Conv2d(inputs, channels, 3), nn.BatchNorm2d(channels), nn.ReLU()])
    model.extend([nn.Flatten(), nn.Linear(channels * 8 * 8, CLASSES)])
    return model, torch.randn(BATCH_SIZE, 3, 16, 16)


KINDS = {
    "wide": lambda width: perceptron(width, 4),
    "deep": lambda layers: perceptron(128, layers),
    "convolutional": convolutional,
}


def from_rank_0(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone()
    dist.broadcast(copy, 0)
    return copy


def time_steps(task: Task, seconds: float, min_samples: int) -> list[float]:
    model, inputs = task
    replica = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    labels = torch.randint(CLASSES, (BATCH_SIZE,))

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(replica(inputs), labels).backward()
        optimizer.step()
        return time.perf_counter() - start

    fitting = torch.tensor([seconds / min(step() for _ in range(5))])
    samples = [step() for _ in range(max(min_samples, int(from_rank_0(fitting))))]
    if not all(parameter.equal(from_rank_0(parameter)) for parameter in model.parameters()):
        raise RuntimeError("the replicas have drifted apart")
    return samples


def main() -> None:
    args = worker_parser(__doc__).parse_args()

    torch.set_num_threads(1)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", args.init_method, rank=rank, world_size=world_size)
    torch.manual_seed(rank)
    for kind, size in args.task:
        samples = time_steps(KINDS[kind](int(size)), args.seconds, args.min_samples)
        if rank == 0:
            print(json.dumps(samples), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
