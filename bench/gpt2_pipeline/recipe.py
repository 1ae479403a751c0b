"""How the gpt2_pipeline example trains, written for `transformers`."""

import math
from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import GPT2LMHeadModel

MAX_GRADIENT_NORM = 1.0


def load_model(folder: Path) -> GPT2LMHeadModel:
    """The folder's model, with dropout off."""
    return GPT2LMHeadModel.from_pretrained(
        folder, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
    )


def next_token_loss(logits: torch.Tensor, next_tokens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), next_tokens.flatten())


def loss_of(model: GPT2LMHeadModel, rows: torch.Tensor) -> torch.Tensor:
    return next_token_loss(model(rows[:, :-1]).logits, rows[:, 1:])


def make_optimizer(parameters: Iterable[torch.Tensor], rate: float) -> torch.optim.AdamW:
    listed = list(parameters)
    matrices = {"params": [p for p in listed if p.dim() > 1], "weight_decay": 0.01}
    vectors = {"params": [p for p in listed if p.dim() == 1], "weight_decay": 0.0}
    return torch.optim.AdamW([matrices, vectors], lr=rate)


def train(
    model: GPT2LMHeadModel, batches: list[torch.Tensor], rate: float, steps: int
) -> list[float]:
    """Takes the first steps of a run of under ten, which has no warm-up. Returns their losses."""
    optimizer = make_optimizer(model.parameters(), rate)
    losses = []
    for step, rows in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.zero_grad()
        loss = loss_of(model, rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        losses.append(loss.item())
    return losses
