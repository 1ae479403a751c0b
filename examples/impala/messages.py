"""What the actors and the learner send each other. messages.h explains the fields."""

from typing import NamedTuple

import torch

Weights = dict[str, torch.Tensor]


class Task(NamedTuple):
    name: str
    observations: int
    actions: int

    def __str__(self) -> str:
        return f"{self.name} (observations: {self.observations}, actions: {self.actions})"


class Rollout(NamedTuple):
    observations: torch.Tensor
    actions: torch.Tensor
    log_probs: torch.Tensor
    rewards: torch.Tensor
    next_observations: torch.Tensor
    fell: torch.Tensor
    ended: torch.Tensor
    scores: list[float]
