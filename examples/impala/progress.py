"""Keeps the score of a run, and shows it."""

import argparse
import collections
import shutil
import statistics
import sys
import threading
import time

import torch
from messages import Rollout, Weights
from tensor_file import tensor_named, write_atomically

EPISODES_IN_MEAN = 20
STEPS_PER_UPDATE = 2048
ERASE_LINE = "\r\x1b[K" if sys.stdout.isatty() else ""

_printing = threading.Lock()


def note(text: str) -> None:
    """Prints a line among the log's, from any thread."""
    with _printing:
        print(ERASE_LINE + text, flush=True)


class Progress:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.recent_scores: collections.deque[float] = collections.deque(maxlen=EPISODES_IN_MEAN)
        self.curve: list[float] = []  # The mean score after each update.
        self.test_score = 0.0  # Of the latest weights, or 0 if they have had no test.
        self.steps = 0  # Since this learner started.
        self.started = time.monotonic()

    @property
    def updates(self) -> int:
        return len(self.curve)

    @property
    def mean_score(self) -> float:
        return statistics.fmean(self.recent_scores or [0])

    @property
    def is_solved(self) -> bool:
        return bool(self.test_score >= self.flags.target)

    @property
    def wants_test(self) -> bool:
        return len(self.recent_scores) == EPISODES_IN_MEAN and self.mean_score >= self.flags.target

    @property
    def is_finished(self) -> bool:
        return self.is_solved or self.updates >= self.flags.max_updates

    def record(self, rollouts: list[Rollout]) -> None:
        """Counts one update."""
        self.test_score = 0
        for rollout in rollouts:
            self.recent_scores.extend(rollout.scores)
            self.steps += rollout.rewards.numel()
        self.curve.append(self.mean_score)
        if self.updates % self.flags.log_interval == 0:
            note(f"update {self.updates}: mean score {self.mean_score:.1f}")
        if ERASE_LINE:
            bar = "#" * min(int(24 * self.mean_score / self.flags.target), 24)
            status = (
                f"[{bar:-<24}] {self.mean_score:.0f} of {self.flags.target}, "
                f"update {self.updates}, {self._speed()}"
            )
            with _printing:
                columns = shutil.get_terminal_size().columns
                print(ERASE_LINE + status[: columns - 1], end="", flush=True)

    def record_test(self, score: float) -> None:
        self.test_score = score
        note(f"A test after update {self.updates} scores {score:.1f}")

    def state(self) -> Weights:
        """Its part of a checkpoint."""
        return {
            "progress.curve": torch.tensor(self.curve, dtype=torch.float64),
            "progress.recent_scores": torch.tensor(self.recent_scores, dtype=torch.float64),
            "progress.test_score": torch.tensor(self.test_score, dtype=torch.float64),
        }

    def restore(self, saved: Weights) -> None:
        self.curve = tensor_named(saved, "progress.curve").tolist()
        self.recent_scores.extend(tensor_named(saved, "progress.recent_scores").tolist())
        self.test_score = float(tensor_named(saved, "progress.test_score"))

    def report(self) -> None:
        """Prints the curve and the totals, and writes the curve's file."""
        note(f"\n{self._chart()}\n")
        verdict = "Solved" if self.is_solved else "Not solved"
        scores = f"the mean score is {self.mean_score:.1f}"
        if self.is_solved:
            scores += f", and the test's is {self.test_score:.1f}"
        note(f"{verdict} in {self.updates:,} updates: {scores}")
        note(f"{self.steps:,} steps in {time.monotonic() - self.started:.1f} s: {self._speed()}")
        if self.flags.curve:
            rows = [
                f"{update},{update * STEPS_PER_UPDATE},{score:.3f}\n"
                for update, score in enumerate(self.curve, 1)
            ]
            table = "update,steps,mean_score\n" + "".join(rows)
            write_atomically(self.flags.curve, table.encode())

    def _speed(self) -> str:
        return f"{self.steps / (time.monotonic() - self.started):,.0f} steps a second"

    def _chart(self, rows: int = 10, columns: int = 64) -> str:
        top = max(self.flags.target, *self.curve)
        samples = [self.curve[((n + 1) * self.updates - 1) // columns] for n in range(columns)]
        lines = ["mean score"]
        for row in range(rows, 0, -1):
            fills = (min(max(score * rows / top - (row - 1), 0), 1) for score in samples)
            cells = "".join(" _.:#"[round(4 * fill)] for fill in fills)
            label = "" if row % 2 else f"{top * row / rows:.0f}"
            lines.append(f"{label:>6} |{cells}".rstrip())
        return "\n".join([*lines, f"{1:>9}{f'update {self.updates}':>{columns - 1}}"])
