"""Asynchronous PPO. ppo.h explains it, and ppo.cpp is the same in C++."""

from typing import NamedTuple

import network
import torch
from messages import Rollout, Task, Weights
from tensor_file import copy_tensors

ROLLOUTS_PER_UPDATE = 8
DISCOUNT = 0.995
TRACE_DECAY = 0.95
CLIP = 0.2
REWARD_SCALE = 0.02
LEARNING_RATE = 0.0007
EPOCHS = 8
MINIBATCHES = 8


class Lessons(NamedTuple):
    """What an update learns from, with a row for each step."""

    inputs: torch.Tensor
    actions: torch.Tensor
    log_probs: torch.Tensor
    advantages: torch.Tensor
    value_targets: torch.Tensor


def vtrace_advantages(
    errors: torch.Tensor, importance: torch.Tensor, ended: torch.Tensor, decay: float
) -> torch.Tensor:
    carried = decay * (1 - ended)
    advantages = errors.clone()
    for step in reversed(range(len(errors) - 1)):
        advantages[step] += carried[step] * importance[step + 1] * advantages[step + 1]
    return advantages


def clipped_gains(ratios: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    return torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)


@torch.no_grad()
def prepare(weights: Weights, rollouts: list[Rollout]) -> Lessons:
    def joined(field: str) -> torch.Tensor:
        return torch.cat([getattr(rollout, field) for rollout in rollouts], 1)

    observations, actions, played = joined("observations"), joined("actions"), joined("log_probs")
    network.update_statistics(weights, observations.flatten(0, 1))
    inputs = network.normalised(weights, observations)

    # An action counts for less if the learner would now choose it less often than the actor did.
    current = network.log_probs(weights, network.action_means(weights, inputs), actions)
    importance = (current - played).clamp_max(0).exp()

    # The robot cannot see the clock, so an episode that runs out of time keeps its later value.
    expected = network.values(weights, inputs)
    later = network.values(weights, network.normalised(weights, joined("next_observations")))
    errors = REWARD_SCALE * joined("rewards") + DISCOUNT * (1 - joined("fell")) * later - expected
    advantages = vtrace_advantages(errors, importance, joined("ended"), DISCOUNT * TRACE_DECAY)
    return Lessons(
        inputs=inputs.flatten(0, 1),
        actions=actions.flatten(0, 1),
        log_probs=played.flatten(),
        advantages=((advantages - advantages.mean()) / (advantages.std() + 1e-8)).flatten(),
        value_targets=(expected + importance * advantages).flatten(),
    )


class Trainer:
    def __init__(self, task: Task) -> None:
        self._weights = network.initial_weights(task)
        self._parameters = {
            name: tensor.requires_grad_()
            for name, tensor in self._weights.items()
            if not name.startswith("input.")
        }
        self._optimizer = torch.optim.Adam(self._parameters.values(), LEARNING_RATE, fused=True)
        # Adam would make its state at the first step, which is too late for `restore`.
        for parameter in self._parameters.values():
            self._optimizer.state[parameter] = {
                "step": torch.zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def update(self, rollouts: list[Rollout]) -> None:
        weights = self._weights
        lessons = prepare(weights, rollouts)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(lessons.inputs)).chunk(MINIBATCHES):
                chosen = Lessons(*(tensor.index_select(0, rows) for tensor in lessons))
                means = network.action_means(weights, chosen.inputs)
                ratios = (
                    network.log_probs(weights, means, chosen.actions) - chosen.log_probs
                ).exp()
                gains = clipped_gains(ratios, chosen.advantages)
                misses = network.values(weights, chosen.inputs) - chosen.value_targets

                self._optimizer.zero_grad()
                torch.autograd.backward((misses.square() - gains).mean())
                self._optimizer.step()

    def weights(self) -> Weights:
        """Returns a copy."""
        return {name: tensor.detach().clone() for name, tensor in self._weights.items()}

    def state(self) -> Weights:
        """Returns the weights and the optimizer's state, and not copies of them."""
        state = {name: tensor.detach() for name, tensor in self._weights.items()}
        for name, parameter in self._parameters.items():
            for entry, tensor in self._optimizer.state[parameter].items():
                state[f"adam.{entry}.{name}"] = tensor
        return state

    def restore(self, saved: Weights) -> None:
        copy_tensors(saved, into=self.state())
