"""The table of round trips of a GPU's tensors, between two processes that share that GPU."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from measure import GRACE_SECONDS, BenchmarkError, environment_of, program_of
from plan import BYTE_WORKLOADS, Contender, Library, Setup

DEVICE = "cuda:0"

WORKLOADS = tuple(
    replace(workload, name=workload.name.replace("echo", "gpu"), kind="device_round_trip")
    for workload in BYTE_WORKLOADS
)

ON_DEVICE = ("--device", DEVICE)
SETUP = Setup(
    "gpu",
    "Two processes on one GPU",
    (
        Contender("tensorcall", Library.TENSORCALL, (*ON_DEVICE, "--variant", "channels")),
        Contender("staged", Library.TENSORCALL, ON_DEVICE, {"TENSORCALL_DEVICE_CHANNELS": "0"}),
    ),
    Contender("PyTorch", Library.PYTORCH, ON_DEVICE),
)

NAME_THE_GPU = f"""
import torch
if torch.cuda.is_available():
    print(torch.cuda.get_device_name("{DEVICE}"))
"""


def output_of(contender: Contender, command: list[str]) -> str:
    try:
        return subprocess.run(
            command,
            env=environment_of(contender),
            stdout=subprocess.PIPE,
            text=True,
            timeout=GRACE_SECONDS,
            check=True,
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError) as error:
        raise BenchmarkError(f"{contender.name}: looking for a GPU: {error}") from error


def obstacle(bin_dir: Path) -> str:
    """Why tensorcall's side cannot run here, or nothing."""
    ours = SETUP.ours[0]
    probe = ["--probe", "--seconds", "0", "--min-samples", "0"]
    return output_of(ours, [*program_of(ours.library, bin_dir), *ours.flags, *probe])


def name(peer: Contender) -> str:
    """The GPU's name, or nothing if PyTorch sees none."""
    return output_of(peer, [sys.executable, "-c", NAME_THE_GPU])
