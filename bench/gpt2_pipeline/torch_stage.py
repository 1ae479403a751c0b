#!/usr/bin/env python3
"""One of two ranks that train GPT-2 as gpt2_pipeline does, on torch.distributed.pipelining."""

import argparse
import time
from pathlib import Path

import recipe
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import GPT2LMHeadModel


class Stage(torch.nn.Module):
    """Has the blocks that the example gives the same rank."""

    def __init__(self, model: GPT2LMHeadModel, is_first: bool) -> None:
        super().__init__()
        config, body = model.config, model.transformer
        output_in_blocks = config.vocab_size / (12 * config.n_embd)
        cut = min(int((config.n_layer + output_in_blocks) / 2 + 0.5), config.n_layer)
        self.is_first = is_first
        self.blocks = body.h[:cut] if is_first else body.h[cut:]
        self.tied = body.wte if is_first else model.lm_head
        self.other = body.wpe if is_first else body.ln_f

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_first:
            x = self.tied(x) + self.other.weight[: x.size(1)]
        for block in self.blocks:
            x = block(x)
        return x if self.is_first else self.tied(self.other(x))


def clip_gradients(stage: Stage) -> None:
    """Clips by the norm over both ranks, in which the tied weight counts once."""
    own = [p for p in stage.parameters() if stage.is_first or p is not stage.tied.weight]
    squared = torch.nn.utils.get_total_norm([p.grad for p in own]).square()
    dist.all_reduce(squared)
    torch.nn.utils.clip_grads_with_norm_(
        stage.parameters(), recipe.MAX_GRADIENT_NORM, squared.sqrt()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    for name in ("--steps", "--batch-size", "--sequence-length", "--micro-batches"):
        parser.add_argument(name, type=int, required=True)
    flags = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(1)
    dist.init_process_group("gloo")
    model = recipe.load_model(flags.model).train()
    vocabulary = model.config.vocab_size
    stage = Stage(model, is_first=dist.get_rank() == 0)
    del model
    optimizer = recipe.make_optimizer(stage.parameters(), 5e-5)
    schedule = Schedule1F1B(
        PipelineStage(stage, dist.get_rank(), 2, torch.device("cpu")),
        flags.micro_batches,
        loss_fn=recipe.next_token_loss,
    )
    for step in range(1, flags.steps + 1):
        start = time.perf_counter()
        rows = torch.randint(vocabulary, (flags.batch_size, flags.sequence_length + 1))
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(rows[:, :-1].contiguous())
        else:
            schedule.step(target=rows[:, 1:].contiguous(), return_outputs=False)
        dist.all_reduce(stage.tied.weight.grad)
        clip_gradients(stage)
        optimizer.step()
        if stage.is_first:
            print(f"step {step}: {1000 * (time.perf_counter() - start):.1f} ms", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
