"""The learner of the example impala, in Python. Its actors are the C++ program, `impala --join`.

They meet at MASTER_ADDR and MASTER_PORT, and may start in any order.
"""

import argparse
import contextlib
import os
import pathlib
import queue
import sys

import torch
from messages import Rollout, Task, Weights
from ppo import ROLLOUTS_PER_UPDATE, Trainer
from progress import Progress, note
from tensor_file import read_tensors, write_tensors

import tensorcall
from tensorcall import rpc

UNLIMITED = 0


def actors() -> list[rpc.WorkerInfo]:
    return [worker for worker in rpc.get_workers() if worker != rpc.get_worker_info()]


class Learner:
    def __init__(self, task: Task, flags: argparse.Namespace) -> None:
        self.task = task
        self.flags = flags
        self.trainer = Trainer(task)
        self.progress = Progress(flags)
        if flags.checkpoint and flags.checkpoint.exists():
            self.resume(flags.checkpoint)
        self.weights = self.trainer.weights()  # Handlers read this, so it is only ever replaced.

    def train(self) -> None:
        # The longer a rollout waits, the older the weights that played it. So the queue is short.
        rollouts: rpc.Queue[Rollout] = rpc.Queue(ROLLOUTS_PER_UPDATE // 2, item_type=Rollout)
        rpc.publish("rollouts", rollouts)

        flags, progress = self.flags, self.progress
        while not progress.is_finished:
            batch = [rollouts.pop(timeout=UNLIMITED) for _ in range(ROLLOUTS_PER_UPDATE)]
            self.trainer.update(batch)
            self.weights = self.trainer.weights()
            # Nothing waits for the replies, so a frozen or dead actor holds nobody up.
            rpc.broadcast(actors(), "impala.load", args=(self.weights,))

            progress.record(batch)
            if progress.wants_test:
                self.ask_for_test()
            is_due = progress.updates % flags.save_every == 0 or progress.is_finished
            if flags.checkpoint and is_due:
                write_tensors(flags.checkpoint, self.trainer.state() | progress.state())

        # An actor that has not been told takes the learner's end for a death, and waits for another.
        for told in rpc.broadcast(actors(), "impala.stop"):
            with contextlib.suppress(tensorcall.Error):  # It is dead, or has left already.
                told.wait()
        rollouts.close()

    def ask_for_test(self) -> None:
        """The policy must also reach the target without its exploring noise, as it will be used."""
        try:
            if testers := actors():
                self.progress.record_test(
                    rpc.rpc_sync(testers[0], "impala.test", args=(self.weights,), timeout=UNLIMITED)
                )
        except tensorcall.Error as error:  # The next update makes up for it.
            note(f"A test was missed: {error}")

    def resume(self, path: pathlib.Path) -> None:
        try:
            saved = read_tensors(path)
            self.trainer.restore(saved)
            self.progress.restore(saved)
        except (OSError, ValueError) as error:
            raise ValueError(f'cannot resume from "{path}": {error}') from error
        note(f"Resuming after update {self.progress.updates}")


def run(flags: argparse.Namespace) -> bool:
    """Returns whether the score reached its target."""
    arrivals: queue.SimpleQueue[rpc.WorkerInfo] = queue.SimpleQueue()
    learner: Learner | None = None

    def on_join(actor: rpc.WorkerInfo) -> None:
        note(f"{actor.name} joined")
        arrivals.put(actor)

    def on_loss(loss: rpc.PeerLoss) -> None:
        if not loss.graceful:
            note(f"{loss.worker.name} was lost")

    @rpc.export("impala.enlist")
    def enlist(task: Task) -> Weights:
        """Gives an actor its first weights. It calls this once it has found the queue."""
        assert learner is not None
        if task != learner.task:
            raise ValueError(f"the learner trains {learner.task}, and not {task}")
        return learner.weights

    options = rpc.TensorPipeRpcBackendOptions(dynamic=True, on_join=on_join, on_loss=on_loss)
    rpc.init_rpc("learner", rpc_backend_options=options)
    note("The learner waits for an actor")
    while learner is None:  # Only the actors have a simulator, so the first one names the task.
        with contextlib.suppress(tensorcall.PeerLostError):
            task = rpc.rpc_sync(arrivals.get(), "impala.task")
            learner = Learner(Task(task.name, task.observations, task.actions), flags)

    note(f"Training {learner.task} until the mean score is {flags.target}")
    learner.train()
    rpc.shutdown()

    if flags.save:
        write_tensors(flags.save, learner.weights)
    learner.progress.report()
    return learner.progress.is_solved


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'must be a whole number from 1, not "{text}"')
    return int(text)


def output(text: str) -> pathlib.Path:
    path = pathlib.Path(text)
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f'cannot write "{text}"')
    return path


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1, help="seeds the learner's random numbers (1)")
    add("--target", type=count, default=1500, help="the mean score to stop at (1500)")
    add("--max-updates", type=count, default=1000, help="give up after this many (1000)")
    add("--log-interval", type=count, default=5, help="updates between log lines (5)")
    add("--checkpoint", type=output, help="keep the training state here, and resume from it")
    add("--save-every", type=count, default=10, help="updates between checkpoints (10)")
    add("--save", type=output, help="write the weights, for torch.load")
    add("--curve", type=output, help="write the learning curve as .csv")
    flags = parser.parse_args()
    if not 0 <= flags.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}")
    if flags.curve and flags.curve.suffix != ".csv":
        parser.error("--curve must end in .csv")
    outputs = [path.resolve() for path in (flags.checkpoint, flags.save, flags.curve) if path]
    if len(set(outputs)) < len(outputs):
        parser.error("one file is given for two outputs")
    return flags


def main() -> None:
    flags = parse_flags()
    torch.manual_seed(flags.seed)
    torch.set_num_threads(1)
    try:
        sys.exit(0 if run(flags) else 1)
    except (OSError, ValueError, tensorcall.Error) as error:
        sys.exit(f"learner.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
