#!/usr/bin/env python3
"""Times a step of gpt2_pipeline beside torch.distributed.pipelining, and measures its memory."""

import argparse
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Work:
    model: Path
    steps: int
    batch_size: int
    sequence_length: int
    micro_batches: int

    def flags(self) -> list[str]:
        """The run is longer than the steps that are timed."""
        values = vars(self) | {"steps": 1000}
        return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


@dataclass(frozen=True)
class Run:
    step_ms: list[float]
    peak_mib: list[float]  # For each rank, up to the last step that was timed.


def peak_mib(process: subprocess.Popen[str]) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def run_ranks(command: list[str], steps: int, settings: dict[str, str]) -> Run:
    """Runs two ranks, and ends them after that many steps, before they save anything."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    environment = os.environ | group | settings | {"OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            command, env=environment | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True
        )
        for rank in range(2)
    ]
    try:
        times: list[float] = []
        for line in ranks[0].stdout or ():
            times += map(float, re.findall(r"^step .* ([\d.]+) ms$", line))
            if len(times) == steps:
                return Run(times[WARM_UP_STEPS:], [peak_mib(rank) for rank in ranks])
        raise RuntimeError(f"{command[0]} ended after {len(times)} steps")
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.wait()


@dataclass(frozen=True)
class Contenders:
    program: Path
    data: Path

    def ours(self, work: Work, settings: dict[str, str] | None = None) -> Run:
        with tempfile.TemporaryDirectory() as output:
            command = [str(self.program), *work.flags()]
            command += [f"--data={self.data}", f"--output={output}", "--no-dropout", "--threads=1"]
            command += ["--log-interval=1", "--save-every=1000"]
            return run_ranks(command, work.steps, settings or {})

    def torch(self, work: Work) -> Run:
        stage = Path(__file__).with_name("torch_stage.py")
        command = [sys.executable, str(stage), *work.flags()]
        return run_ranks(command, work.steps, {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})


def make_small_model(folder: Path, width: int) -> Path:
    """Four blocks with random weights, and a token for each byte."""
    sizes = {"vocab_size": 256, "n_positions": 256, "n_embd": width, "n_layer": 4, "n_head": 4}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def print_speed(name: str, work: Work, contenders: Contenders, rounds: int) -> None:
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(rounds):
        ours += contenders.ours(work).step_ms
        theirs += contenders.torch(work).step_ms
    a, b = statistics.median(ours), statistics.median(theirs)
    batch = f"{work.batch_size} x {work.sequence_length} tokens in {work.micro_batches}"
    print(f"| {name} | {batch} | {a:,.1f} ms | {b:,.1f} ms | {b / a:.2f} |", flush=True)


def print_memory(model: Path, contenders: Contenders) -> None:
    print("\n| Micro-batches of 4 x 256 tokens | Peak of stage 0 | Peak of stage 1 |")
    print("| --- | ---: | ---: |")
    for count in (4, 32):
        # Freed tensors go back to the system at once, so the peak is that of the live ones.
        run = contenders.ours(
            Work(model, 3, 4 * count, 256, count), {"MALLOC_MMAP_THRESHOLD_": "65536"}
        )
        print(f"| {count} | {run.peak_mib[0]:.0f} MiB | {run.peak_mib[1]:.0f} MiB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/bin/gpt2_pipeline"))
    parser.add_argument("--model", type=Path, help="a Hugging Face GPT-2 folder, for one more row")
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text")
    parser.add_argument("--rounds", type=int, default=2, help="how often the two take turns")
    flags = parser.parse_args()
    contenders = Contenders(flags.program, flags.data)
    with tempfile.TemporaryDirectory() as scratch:
        small = make_small_model(Path(scratch, "small"), 32)
        wider = make_small_model(Path(scratch, "wider"), 128)
        print("| A step on two stages | Batch | tensorcall | PyTorch | ratio |")
        print("| --- | --- | ---: | ---: | ---: |")
        print_speed("4 blocks of width 32", Work(small, 60, 16, 32, 16), contenders, flags.rounds)
        if flags.model:
            work = Work(flags.model, 5, 4, 128, 4)
            print_speed(flags.model.name, work, contenders, flags.rounds)
        print_memory(wider, contenders)


if __name__ == "__main__":
    main()
