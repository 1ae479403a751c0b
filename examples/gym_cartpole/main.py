"""Trains a policy for Gymnasium's CartPole by REINFORCE, with an agent and several observers.

Each observer steps an environment in a process of its own, and asks the agent for every action.
"""

import argparse
import collections
import os
import random
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import gymnasium
import torch

from tensorcall import rpc

GAMMA = 0.99
EPISODES_PER_UPDATE = 4
EPISODES_IN_MEAN = 20


class Episode(NamedTuple):
    states: torch.Tensor
    actions: torch.Tensor
    rewards: list[float]


class Agent:
    """It has the policy. Observers call `act` at the same time, on the agent's threads."""

    def __init__(self) -> None:
        self.policy = torch.nn.Sequential(
            torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2)
        )
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.01)

    @torch.no_grad()
    def act(self, state: torch.Tensor, chance: float) -> int:
        # The observer rolls the die, so that a run does not depend on the order of the calls.
        return int(chance > self.policy(state).softmax(0)[0])

    def learn(self, episodes: list[Episode]) -> None:
        returns = torch.cat([discounted(episode.rewards) for episode in episodes])
        advantages = (returns - returns.mean()) / (returns.std() + 1e-8)
        logits = self.policy(torch.cat([episode.states for episode in episodes]))
        actions = torch.cat([episode.actions for episode in episodes])
        surprise = torch.nn.functional.cross_entropy(logits, actions, reduction="none")
        self.optimizer.zero_grad()
        torch.autograd.backward((surprise * advantages).mean())
        self.optimizer.step()


class Observer:
    def __init__(self, agent: rpc.RRef[Agent]) -> None:
        self.agent = agent
        self.environment = gymnasium.make("CartPole-v1")

    def play(self, seed: int) -> Episode:
        die = random.Random(seed)
        observation, _ = self.environment.reset(seed=seed)
        states, actions, rewards = [], [], []
        is_over = False
        while not is_over:
            states.append(torch.tensor(observation))
            actions.append(self.agent.rpc_sync().act(states[-1], die.random()))
            observation, reward, has_fallen, is_out_of_time, _ = self.environment.step(actions[-1])
            rewards.append(float(reward))
            is_over = has_fallen or is_out_of_time
        return Episode(torch.stack(states), torch.tensor(actions), rewards)


def discounted(rewards: list[float]) -> torch.Tensor:
    returns = [0.0]
    for reward in reversed(rewards):
        returns.append(reward + GAMMA * returns[-1])
    return torch.tensor(returns[:0:-1])


def train(flags: argparse.Namespace) -> bool:
    """Returns whether the mean reward has reached the target."""
    torch.manual_seed(flags.seed)
    seeds = random.Random(flags.seed)
    agent = Agent()
    # An observer has one environment, so its episodes take turns.
    observers = [
        rpc.remote(worker, Observer, args=(rpc.RRef(agent),)).with_turns()
        for worker in rpc.get_workers()[1:]
    ]
    recent: collections.deque[float] = collections.deque(maxlen=EPISODES_IN_MEAN)
    steps, started = 0, time.monotonic()
    for played in range(EPISODES_PER_UPDATE, flags.max_episodes + 1, EPISODES_PER_UPDATE):
        playing = [
            observers[turn % len(observers)].rpc_async().play(seeds.getrandbits(32))
            for turn in range(EPISODES_PER_UPDATE)
        ]
        episodes = torch.futures.wait_all(playing)
        agent.learn(episodes)

        recent.extend(sum(episode.rewards) for episode in episodes)
        steps += sum(len(episode.rewards) for episode in episodes)
        mean = statistics.fmean(recent)
        if len(recent) == EPISODES_IN_MEAN and mean >= flags.target:
            rate = steps / (time.monotonic() - started)
            print(
                f"Solved in {played} episodes: mean reward {mean:.1f}, {rate:,.0f} steps a second"
            )
            return True
        if played % EPISODES_IN_MEAN == 0:
            print(f"episode {played}: mean reward {mean:.1f}", flush=True)
    print(f"Not solved in {flags.max_episodes} episodes", file=sys.stderr)
    return False


def work(rank: int, world_size: int, init_method: str, flags: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    rpc.init_rpc(
        f"observer{rank}" if rank else "agent",
        rank=rank,
        world_size=world_size,
        rpc_backend_options=rpc.TensorPipeRpcBackendOptions(init_method=init_method),
    )
    has_failed = rank == 0 and not train(flags)
    rpc.shutdown()  # The observers serve the agent's calls in here.
    if has_failed:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world-size", type=int, default=3, help="the agent and its observers (3)")
    parser.add_argument("--target", type=float, default=475, help="the mean reward to reach (475)")
    parser.add_argument("--max-episodes", type=int, default=2000, help="when to give up (2000)")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    is_launched = "RANK" in os.environ
    world_size = int(os.environ["WORLD_SIZE"]) if is_launched else flags.world_size
    if world_size < 2:
        parser.error(f"an agent needs an observer, so the world size cannot be {world_size}")

    if is_launched:
        work(int(os.environ["RANK"]), world_size, "env://", flags)
        return
    with tempfile.TemporaryDirectory() as folder:
        arguments = world_size, f"file://{folder}/store", flags
        torch.multiprocessing.spawn(work, arguments, world_size)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
