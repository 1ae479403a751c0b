"""Does in Python what impala_parts_test.cpp does in C++, so that the test can compare the two."""

import pathlib
import sys

import gymnasium
import torch
from messages import Rollout, Task
from ppo import Trainer
from tensor_file import read_tensors, write_tensors


def update(path: pathlib.Path) -> None:
    """Replaces a trainer's state and a rollout by the state after an update on that rollout."""
    given = read_tensors(path)
    rollout = Rollout._make([*(given[field] for field in Rollout._fields[:-1]), []])
    trainer = Trainer(Task("", rollout.observations.size(2), rollout.actions.size(2)))
    trainer.restore(given)
    torch.manual_seed(2)
    trainer.update([rollout])
    write_tensors(path, trainer.state())


def hop(path: pathlib.Path) -> None:
    """Replaces actions by what they lead to in Gymnasium's hopper, and prints its model's path."""
    environment = gymnasium.make("Hopper-v5", reset_noise_scale=0)
    outcomes = {}
    for episode, actions in read_tensors(path).items():
        environment.reset()
        rows = []
        for action in actions.double().clamp(-1, 1):
            observation, reward, has_fallen, _, _ = environment.step(action.numpy())
            rows.append([*observation, reward, has_fallen])
            if has_fallen:
                break
        outcomes[episode] = torch.tensor(rows, dtype=torch.float32)
    write_tensors(path, outcomes)
    print("model:", environment.get_wrapper_attr("fullpath"))


if __name__ == "__main__":
    torch.set_num_threads(1)
    {"update": update, "hop": hop}[sys.argv[1]](pathlib.Path(sys.argv[2]))
