"""Scores a saved policy in Gymnasium's Hopper-v5. It needs gymnasium[mujoco], and no tensorcall."""

import argparse
import pathlib
import statistics
import sys
from typing import Any

import gymnasium
import network
import torch
from messages import Task, Weights
from tensor_file import copy_tensors, read_tensors


def play(environment: gymnasium.Env[Any, Any], weights: Weights, seed: int) -> float:
    """Plays an episode with the policy's mean actions, and returns its total reward."""
    observation, _ = environment.reset(seed=seed)
    score, is_over = 0.0, False
    while not is_over:
        inputs = network.normalised(weights, torch.from_numpy(observation).float())
        action = network.action_means(weights, inputs).clamp(-1, 1)
        observation, reward, has_fallen, is_out_of_time, _ = environment.step(action.numpy())
        score += float(reward)
        is_over = has_fallen or is_out_of_time
    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", type=pathlib.Path, help="a file of --save or --checkpoint")
    parser.add_argument("--model", type=pathlib.Path, help="a robot in place of Gymnasium's own")
    parser.add_argument("--episodes", type=int, default=20, help="how many to play (20)")
    flags = parser.parse_args()
    if flags.episodes < 1:
        parser.error("--episodes must be at least 1")
    torch.set_num_threads(1)

    # Gymnasium looks for a bare name among its own models.
    model = str(flags.model.resolve()) if flags.model else "hopper.xml"
    try:
        environment = gymnasium.make("Hopper-v5", xml_file=model)
    except (OSError, ValueError, gymnasium.error.DependencyNotInstalled) as error:
        sys.exit(f'score.py: cannot use the model "{model}": {error}')
    observations, actions = environment.reset()[0], environment.action_space.sample()
    weights = network.initial_weights(Task(model, len(observations), len(actions)))
    try:
        copy_tensors(read_tensors(flags.policy), into=weights)
    except (OSError, ValueError) as error:
        sys.exit(f'score.py: cannot use the policy "{flags.policy}": {error}')

    scores = [play(environment, weights, seed) for seed in range(flags.episodes)]
    print(
        f"Mean score {statistics.fmean(scores):.1f} over {len(scores)} episodes, "
        f"from {min(scores):.1f} to {max(scores):.1f}"
    )


if __name__ == "__main__":
    main()
