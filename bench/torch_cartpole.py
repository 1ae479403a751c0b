"""examples/rl_cartpole with one observer, on torch.distributed.rpc.

It has the same network, operators, learning rule and calls.
"""

import math
import random
import time
from pathlib import Path

import torch
from torch import nn
from torch.distributed import rpc

OBSERVER = 1
GAMMA = 0.99
MAX_POSITION = 2.4
MAX_ANGLE = math.radians(12)
MAX_STEPS = 500
PERFECT_RETURN = (1 - GAMMA**MAX_STEPS) / (1 - GAMMA)

State = tuple[float, float, float, float]


def advance(state: State, action: int) -> State:
    gravity, pole_mass, total_mass, half_length, seconds = 9.8, 0.1, 1.1, 0.5, 0.02
    x, x_dot, theta, theta_dot = state
    sin, cos = math.sin(theta), math.cos(theta)
    moment = pole_mass * half_length
    thrust = ((10 if action else -10) + moment * theta_dot**2 * sin) / total_mass
    effective_length = half_length * (4 / 3 - pole_mass * cos**2 / total_mass)
    theta_acceleration = (gravity * sin - cos * thrust) / effective_length
    x_acceleration = thrust - moment * theta_acceleration * cos / total_mass
    return (
        x + seconds * x_dot,
        x_dot + seconds * x_acceleration,
        theta + seconds * theta_dot,
        theta_dot + seconds * theta_acceleration,
    )


class Agent:
    def __init__(self, policy: Path | None, graph_per_step: bool) -> None:
        self.graph_per_step = graph_per_step
        self.scale = torch.tensor([1 / MAX_POSITION, 1, 1 / MAX_ANGLE, 1])
        self.layers = nn.ModuleDict({"hidden": nn.Linear(4, 128), "output": nn.Linear(128, 2)})
        if policy:
            weights = dict(torch.load(policy))
            weights["hidden.weight"] /= self.scale  # The file has the scale folded in.
            self.layers.load_state_dict(weights)
        self.weights = tuple(self.layers.parameters())
        self.optimizer = torch.optim.Adam(self.weights, lr=3e-3)
        self.random = random.Random(1)
        self.baseline: float | None = None
        self.forget_episode()

    def forget_episode(self) -> None:
        self.seen: list[torch.Tensor] = []  # The logits with their graphs, or else the states.
        self.actions: list[int] = []
        self.rewards: list[float] = []
        self.truncated = False

    def select_action(self, state: torch.Tensor) -> int:
        hidden_weight, hidden_bias, output_weight, output_bias = self.weights
        with torch.set_grad_enabled(self.graph_per_step):
            hidden = torch.addmv(hidden_bias, hidden_weight, state * self.scale).relu_()
            logits = torch.addmv(output_bias, output_weight, hidden)
        left, right = logits.tolist()
        action = int(self.random.random() < 1 / (1 + math.exp(left - right)))
        self.seen.append(logits if self.graph_per_step else state)
        self.actions.append(action)
        return action

    def report_rewards(self, rewards: list[float], truncated: bool) -> None:
        self.rewards = rewards
        self.truncated = truncated

    def finish_episode(self) -> int:
        """Takes one REINFORCE step, and returns the episode's length."""
        future = PERFECT_RETURN if self.truncated else 0.0
        returns = [future := reward + GAMMA * future for reward in reversed(self.rewards)][::-1]
        mean = sum(returns) / len(returns)
        self.baseline = mean if self.baseline is None else 0.9 * self.baseline + 0.1 * mean
        advantages = torch.tensor(returns) - self.baseline

        logits = torch.stack(self.seen)
        if not self.graph_per_step:
            logits = self.layers.output(self.layers.hidden(logits * self.scale).relu())
        chosen = logits.log_softmax(1).gather(1, torch.tensor(self.actions).unsqueeze(1)).squeeze(1)
        self.optimizer.zero_grad()
        (-(chosen * advantages).sum()).backward()
        self.optimizer.step()
        self.forget_episode()
        return len(returns)


# Plain functions, since the proxy of RRef.rpc_sync() does more work at every call.


def select_action(agent: rpc.RRef, state: torch.Tensor) -> int:
    return agent.local_value().select_action(state)


def report_rewards(agent: rpc.RRef, rewards: list[float], truncated: bool) -> None:
    agent.local_value().report_rewards(rewards, truncated)


def run_episode(agent: rpc.RRef, number: int) -> None:
    owner = agent.owner()
    start = random.Random(number)
    state = tuple(start.uniform(-0.05, 0.05) for _ in range(4))
    rewards: list[float] = []
    fell = False
    while not fell and len(rewards) < MAX_STEPS:
        state = advance(state, rpc.rpc_sync(owner, select_action, (agent, torch.tensor(state))))
        fell = abs(state[0]) > MAX_POSITION or abs(state[2]) > MAX_ANGLE
        rewards.append(1.0)
    rpc.rpc_sync(owner, report_rewards, (agent, rewards, not fell))


def time_steps(policy: Path | None, graph_per_step: bool, seconds: float) -> list[float]:
    """The seconds a step of each episode, its learning included. The first is left out."""
    torch.manual_seed(1)
    agent = Agent(policy, graph_per_step)
    reference = rpc.RRef(agent)

    def episode(number: int) -> float:
        start = time.perf_counter()
        rpc.rpc_sync(OBSERVER, run_episode, (reference, number))
        steps = agent.finish_episode()
        return (time.perf_counter() - start) / steps

    episode(0)
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while not samples or time.perf_counter() < deadline:
        samples.append(episode(len(samples) + 1))
    return samples
