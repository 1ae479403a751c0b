"""The policy and the value function. network.h lists their weights, which the actors run in C++."""

import itertools
import math

import torch
from messages import Task, Weights

LAYERS = 3
HIDDEN_UNITS = 64
MAX_INPUT = 10


def initial_weights(task: Task) -> Weights:
    weights = {
        "input.mean": torch.zeros(task.observations),
        "input.variance": torch.ones(task.observations),
        "input.count": torch.zeros(()),
        "policy.log_std": torch.zeros(task.actions),
    }
    # A small last layer makes the first actions mere noise, whatever the observations are.
    for network, outputs, output_gain in ("policy", task.actions, 0.01), ("value", 1, 1.0):
        sizes = task.observations, HIDDEN_UNITS, HIDDEN_UNITS, outputs
        for layer, (columns, rows) in enumerate(itertools.pairwise(sizes)):
            gain = output_gain if layer == LAYERS - 1 else 1
            weights[f"{network}.{layer}.weight"] = torch.randn(rows, columns) * gain / columns**0.5
            weights[f"{network}.{layer}.bias"] = torch.zeros(rows)
    return weights


def update_statistics(weights: Weights, observations: torch.Tensor) -> None:
    """Adds `observations`, one to a row, to the statistics by which the inputs are normalised."""
    mean, variance = weights["input.mean"], weights["input.variance"]
    share = len(observations) / weights["input.count"].add_(len(observations))
    shift = observations.mean(0) - mean
    spread = observations.var(0, correction=0)
    variance.copy_((1 - share) * (variance + share * shift.square()) + share * spread)
    mean.add_(share * shift)


def normalised(weights: Weights, observations: torch.Tensor) -> torch.Tensor:
    scale = (weights["input.variance"] + 1e-8).rsqrt()
    return ((observations - weights["input.mean"]) * scale).clamp(-MAX_INPUT, MAX_INPUT)


def action_means(weights: Weights, inputs: torch.Tensor) -> torch.Tensor:
    return _run_layers(weights, "policy", inputs)


def log_probs(weights: Weights, means: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    log_std = weights["policy.log_std"]
    deviations = (actions - means) / log_std.exp()
    return (-0.5 * (deviations.square() + math.log(2 * math.pi)) - log_std).sum(-1)


def values(weights: Weights, inputs: torch.Tensor) -> torch.Tensor:
    return _run_layers(weights, "value", inputs).squeeze(-1)


def _run_layers(weights: Weights, network: str, x: torch.Tensor) -> torch.Tensor:
    for layer in range(LAYERS):
        name = f"{network}.{layer}"
        x = torch.nn.functional.linear(
            x.tanh() if layer else x, weights[f"{name}.weight"], weights[f"{name}.bias"]
        )
    return x
