"""The table of training steps. Each kind is a model of both data-parallel workers."""

from plan import Contender, Library, Setup, Workload

WORKLOADS = (
    Workload("ddp-small", "4 layers of 64, 53 KB", "wide", 64),
    Workload("ddp-deep", "32 layers of 128, 2.1 MB", "deep", 32),
    Workload("ddp-wide", "4 layers of 2048, 50 MB", "wide", 2048),
    Workload("ddp-conv", "4 convolutions with batch norm, 0.6 MB", "convolutional", 64),
)

SETUP = Setup(
    "ddp",
    "A training step on Gloo",
    (
        Contender("tensorcall", Library.TENSORCALL_DDP),
        Contender("all-reduce", Library.TENSORCALL_DDP, ("--variant", "plain")),
    ),
    Contender("PyTorch", Library.PYTORCH_DDP),
)
