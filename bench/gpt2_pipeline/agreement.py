#!/usr/bin/env python3
"""Runs gpt2_pipeline on a real model and text, and checks its results against `transformers`."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import recipe
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

STEPS, BATCH_SIZE, ROW_LENGTH, RATE = 5, 4, 64, 5e-5
TOLERANCE = 1e-3


def report(passed: bool, finding: str) -> bool:
    print("ok    " if passed else "FAILED", finding, flush=True)
    return passed


def compare(program: Path, folder: Path, text: Path, scratch: Path) -> bool:
    command = [program, "--model", folder, "--data", text, "--output", scratch / "tuned"]
    command += ["--dump", scratch / "dump", "--no-dropout", "--log-interval", 1, "--steps", STEPS]
    command += ["--batch-size", BATCH_SIZE, "--sequence-length", ROW_LENGTH, "--micro-batches", 3]
    command += ["--learning-rate", RATE]
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout
    losses = [float(loss) for loss in re.findall(rb"step \d+ of \d+: loss ([\d.]+)", output)]
    dump = load_file(scratch / "dump")
    batches = [dump[f"batch{step}"] for step in range(STEPS)]

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(text.read_text(encoding="utf-8-sig"), verbose=False).input_ids
    results = [report(tokens == dump["tokens"].tolist(), f"{len(tokens):,} token ids are equal")]

    model = recipe.load_model(folder)
    rows = torch.tensor(tokens).unfold(0, ROW_LENGTH + 1, ROW_LENGTH)
    held_out = rows[-min(max(len(rows) // 20, 1), 32) :]
    with torch.no_grad():
        gap = (model(batches[0][:1, :-1]).logits - dump["logits"]).abs().max().item()
        before = recipe.loss_of(model, held_out).item()
        after = recipe.loss_of(recipe.load_model(scratch / "tuned"), held_out).item()
    results.append(report(gap <= TOLERANCE, f"the logits differ by at most {gap:.1e}"))
    results.append(report(after < before, f"the held-out loss was {before:.4f}, is {after:.4f}"))

    expected = recipe.train(model, batches, RATE, STEPS)
    gap = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
    results.append(report(gap <= TOLERANCE, f"{STEPS} steps' losses differ by at most {gap:.1e}"))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/bin/gpt2_pipeline"))
    parser.add_argument("--model", type=Path, required=True, help="a Hugging Face GPT-2 folder")
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return 0 if compare(flags.program, flags.model, flags.data, Path(scratch)) else 1


if __name__ == "__main__":
    sys.exit(main())
