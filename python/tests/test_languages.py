"""Python and C++ in one group. tests/languages/cpp_peer.cpp is the worker named "sim"."""

import dataclasses
import datetime
import enum
import functools
import os
import pathlib
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import numpy as np
import pytest
import torch
from jobs import in_job, join, run_ranks

import tensorcall
from tensorcall import autograd, rpc
from tensorcall._core import native
from tensorcall.optim import DistributedOptimizer

PEER = pathlib.Path(native.__file__).parent.parent / "cpp_peer"


def with_cpp(test):
    """Runs a test on worker0, in a group with "sim" and with worker2."""

    @functools.wraps(test)
    def run(**fixtures):
        def work(rank, init_method):
            if rank == 1:
                os.execv(PEER, [PEER, "sim", "1", "3", init_method])
            export_policy()
            join(rank, 3, init_method)
            if rank == 0:
                test(**fixtures)
            rpc.barrier(tag="end", timeout=0)
            rpc.shutdown()

        run_ranks(3, work)

    return run


class Mood(enum.Enum):
    CALM = 0
    CROSS = 7


class Step(NamedTuple):
    state: torch.Tensor
    reward: float
    done: bool


@dataclasses.dataclass
class Tree:
    label: str
    children: "list[Tree]"


weight = torch.full((2,), 0.5, requires_grad=True)


def export_policy():
    @rpc.export("policy.act")
    def act(state: torch.Tensor) -> int:
        return "no number" if state.numel() == 1 else int(state.argmax())

    @rpc.export("policy.review")
    async def review(
        steps: list[Step], mood: Mood, bias: Annotated[int, "i16"], tree: Tree
    ) -> Step:
        assert (mood, tree, type(steps[0])) == (Mood.CROSS, Tree("a", [Tree("b", [])]), Step)
        return Step(steps[0].state + steps[1].state, steps[0].reward + bias, steps[1].done)

    @rpc.export("policy.layer")
    def layer(x: torch.Tensor) -> torch.Tensor:
        return x * weight

    @rpc.export("policy.weight")
    def own_weight() -> rpc.RRef[torch.Tensor]:
        return rpc.RRef(weight)

    @rpc.export("policy.words")
    def words(count: int) -> Iterator[str]:
        yield from map(str, range(count))


def everything(**changes):
    step = Step(torch.ones(2), 1.5, True)
    return {
        "small": -128,
        "large": 2**64 - 1,
        "single": 0.25,
        "brain": 1.5,
        "letter": "x",
        "grade": ord("B"),
        "text": "é\udcff",
        "numbers": np.array([1, 2]),
        "pair": (3, -4),
        "tags": {"a", "b"},
        "steps": {(1, 2): step},
        "tensors": [np.arange(3)[::-1], None, torch.ones(1 << 16)],
        "blanks": [None, None],
        "mood": Mood.CROSS,
        "mixed": [1, 1.0, True, "one", step, np.float32(2)],
        "point": 1 + 2j,
        "delay": datetime.timedelta(seconds=1.5),
        "path": pathlib.Path("a/b"),
        "device": "cpu",
        "tree": Tree("a", [Tree("b", [Tree("c", [])])]),
    } | changes


@with_cpp
def test_values_convert_both_ways():
    given = everything()
    assert rpc.rpc_sync("sim", "app::describe", (given,)) == (
        "-128 18446744073709551615 0.25 1.5 x 3 2 -4 1.5 7 102340 (1,2) 1500 cpu c"
    )
    back = rpc.rpc_async("sim", "app::echo", (given,)).wait()
    numbers = ("small", "large", "single", "brain", "grade", "point")
    for field in (*numbers, "letter", "text", "tags", "blanks", "delay", "path"):
        assert getattr(back, field) == given[field]
    assert (back.numbers, back.pair, back.mood) == ([1.0, 2.0], [3, -4], 7)
    assert back.device == torch.device("cpu")
    state, reward, done = back.steps[1, 2]
    assert (state.tolist(), reward, done) == ([1, 1], 1.5, True)
    assert back.tensors[0].tolist() == [2, 1, 0]
    assert back.tensors[1] is None
    assert back.tensors[2].sum() == 1 << 16
    assert [type(one) for one in back.mixed[:4]] == [int, float, bool, str]
    assert back.tree.children[0].children[0].label == "c"
    assert rpc.rpc_sync("sim", "app::echo", (back,)).tree == back.tree
    assert rpc.rpc_sync("sim", "app::scale", (np.ones(2, ">f4"), 2)).tolist() == [2, 2]


@with_cpp
def test_a_wrong_call_says_what_is_right():
    assert ("app::scale", "(tensor, f64) -> tensor") in rpc.list_functions("sim")
    assert ("new app::Env", "(integer)") in rpc.list_functions("sim")
    assert all("app::" in name for name, _ in rpc.list_functions("sim"))
    assert all(name.startswith("policy.") for name, _ in rpc.list_functions(2))

    signature = r"app::scale\(tensor, f64\) -> tensor"
    for args, kwargs, fault in [
        ((torch.ones(1), "2"), {}, r"at args\[1\], f64 cannot take the str '2'"),
        (([1.0], 2), {}, r"at args\[0\], tensor cannot take the list"),
        ((torch.ones(1),), {}, "takes 2 arguments, not 1"),
        ((torch.ones(1),), {"k": 2}, "by position"),
    ]:
        with pytest.raises(TypeError, match=f"{signature}.*{fault}"):
            rpc.rpc_sync("sim", "app::scale", args, kwargs)
    for changes, fault in [
        ({"small": 128}, r"\.small, i8"),
        ({"large": -1}, r"\.large, u64"),
        ({"single": 1e300}, r"\.single, f32"),
        ({"small": 1.5}, r"\.small, i8"),
        ({"numbers": [1, "2"]}, r"\.numbers\[1\], f64"),
        ({"numbers": iter([1])}, "make a list of it"),
        ({"tags": "ab"}, r"\.tags, set"),
        ({"pair": [1]}, "it has 1 items"),
        ({"mixed": [None]}, r"\.mixed\[0\], variant"),
        ({"tree": {"label": "a"}}, "lacks the field 'children'"),
        ({"smal": 1}, "no field 'smal'"),
    ]:
        with pytest.raises(TypeError, match=fault):
            rpc.rpc_sync("sim", "app::echo", (everything(**changes),))

    with pytest.raises(tensorcall.ProtocolError, match="did you mean app::scale"):
        rpc.rpc_sync("sim", "scale")
    with pytest.raises(tensorcall.ProtocolError, match=r"C\+\+ worker, which runs no pickled"):
        rpc.rpc_sync("sim", print)
    with pytest.raises(TypeError, match="cannot convert the Secret"):
        rpc.rpc_sync("sim", "app::secret")
    with pytest.raises(TypeError, match="call it with remote"):
        rpc.rpc_sync("sim", "app::Env", (1,))
    with pytest.raises(TypeError, match="is not a stream"):
        rpc.rpc_stream("sim", "app::fail", ("no",))
    with pytest.raises(tensorcall.RemoteError, match="std::out_of_range: no way"):
        rpc.rpc_sync("sim", "app::fail", ("no way",))


def step_there(env):
    return env.rpc_sync().step(1).reward


@with_cpp
def test_objects_and_references_cross():
    env = rpc.remote("sim", "app::Env", (42,))
    assert env.rpc_sync().step(1).reward == 43
    assert env.rpc_async().step(1).wait().state.tolist() == [44, 44]
    assert env.remote().step(1).to_here().reward == 45
    assert rpc.rpc_sync("sim", "app::step_other", (env,)) == 46
    assert rpc.rpc_sync(2, step_there, (env,)) == 47
    rewards = []
    with pytest.raises(tensorcall.RemoteError, match="the game is over"):
        for step in env.rpc_stream().play(300):
            rewards.append(step.reward)
    assert rewards == list(range(48, 348))
    assert step_there(rpc.remote("sim", "app::Env", (2.0,))) == -1
    assert step_there(rpc.remote("sim", "app::Env", ("abc",))) == 4
    assert step_there(rpc.remote("sim", "app::make_env")) == 6
    with pytest.raises(AttributeError, match="app::Env::jump"):
        env.rpc_sync().jump()
    with pytest.raises(TypeError, match="it refers to app::Env"):
        rpc.rpc_sync("sim", "app::hand_back", (env,))
    with pytest.raises(tensorcall.Error, match="app::Env has no codec"):
        env.to_here()

    assert rpc.rpc_sync("sim", "app::fetch_step", (rpc.RRef(Step(None, 3, True)),)).reward == 3
    with pytest.raises(tensorcall.RemoteError, match="lacks the field 'state'"):
        rpc.rpc_sync("sim", "app::fetch_step", (rpc.RRef(5),))
    theirs = rpc.rpc_sync("sim", "app::hand_back", (rpc.remote(2, torch.ones, (3,)),))
    assert theirs.rpc_sync().sum() == theirs.to_here().sum() == 3
    assert rpc.rpc_sync("sim", "app::hand_back", (None,)) is None


@with_cpp
def test_cpp_calls_what_python_has_exported():
    state = torch.tensor([0.0, 2.0, 1.0])
    assert rpc.rpc_sync("sim", "app::ask_policy", (state,)) == 1
    assert rpc.rpc_sync(2, "policy.act", (state,)) == 1
    review = rpc.rpc_sync("sim", "app::ask_for_review")
    assert (review.state.item(), review.reward, review.done) == (3, -2.5, True)
    assert rpc.rpc_sync("sim", "app::ask_for_words", (12,)) == "01234567891011"
    with pytest.raises(tensorcall.RemoteError, match=r"another signature.*\(tensor\) -> i64"):
        rpc.rpc_sync("sim", "app::ask_policy_wrongly", (state,))
    with pytest.raises(TypeError, match="the result of policy.act, i64 cannot take"):
        rpc.rpc_sync("sim", "app::ask_policy", (torch.ones(1),))
    with pytest.raises(tensorcall.UsageError, match="before init_rpc"):
        rpc.export("late")(step_there)


def test_an_export_needs_annotations_that_cpp_knows():
    def bare(x) -> int: ...
    def vague(x: list) -> int: ...
    def endless(*x: int) -> int: ...
    def misspelled(x: Annotated[int, "int32"]) -> None: ...

    for function, fault in [
        (bare, "parameter x needs an annotation"),
        (vague, "stands for no C"),
        (endless, r"no parameter like \*x"),
        (misspelled, "'int32' is not a type"),
    ]:
        with pytest.raises(TypeError, match=fault):
            rpc.export("wrong")(function)
    with pytest.raises(TypeError, match="takes the name"):
        rpc.export(bare)


@with_cpp
def test_queues_names_and_barriers_cross():
    steps = rpc.Queue(4, Step)
    rpc.publish("steps", steps)
    forwarding = rpc.rpc_async("sim", "app::forward_states")
    for reward in range(3):
        steps.push(Step(torch.ones(2), reward, False))
    with pytest.raises(TypeError, match=r"item\.reward"):
        steps.push(Step(torch.ones(2), "much", False))
    steps.close()
    with pytest.raises(tensorcall.ProtocolError, match="queue<list<tensor>>"):
        rpc.lookup("states", rpc.Queue[Step])
    states = rpc.lookup("states")
    assert [states.pop()[1].tolist() for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]
    with pytest.raises(tensorcall.QueueClosedError):
        states.pop()
    forwarding.wait()

    others = [rpc.rpc_async("sim", "app::meet"), rpc.rpc_async(2, rpc.barrier, ((), "both"))]
    assert rpc.wait_any(others, timeout=0.05) is None
    rpc.barrier(tag="both")
    torch.futures.wait_all(others)
    replies = rpc.broadcast([0, 2, "sim"], "policy.act", (torch.arange(3),))
    assert [reply.wait() for reply in replies[:2]] == [2, 2]
    with pytest.raises(tensorcall.ProtocolError, match="not registered"):
        replies[2].wait()


class Point(NamedTuple):
    x: int


class Place(NamedTuple):
    x: int


class Colour(enum.Enum):
    RED = 7


@in_job(1)
def test_a_value_keeps_its_own_class_among_alternatives():
    queue = rpc.Queue(1, dict[Point, Mood | Colour | Point | Place])
    for value in (Colour.RED, Mood.CROSS, Place(2), Point(2)):
        queue.push({Point(1): value})
        ((key, arrived),) = queue.pop().items()
        assert (type(key), type(arrived), arrived) == (Point, type(value), value)


def local_run(make_optimizer, steps, max_norm=None):
    python, cpp = (torch.full((2,), value, requires_grad=True) for value in (0.5, 3.0))
    optimizer = make_optimizer([python, cpp])
    for _ in range(steps):
        optimizer.zero_grad()
        (cpp * 2 * python).square().sum().backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_([python, cpp], max_norm)
        optimizer.step()
    return python, cpp


@with_cpp
def test_a_python_optimizer_steps_both_languages():
    for kind, options in [
        (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}),
        (torch.optim.Adam, {"lr": 0.1, "betas": (0.8, 0.9), "amsgrad": True}),
        (torch.optim.AdamW, {"lr": 0.1}),
        (torch.optim.Adagrad, {"lr": 0.1, "lr_decay": 0.5}),
        (torch.optim.RMSprop, {"lr": 0.01, "momentum": 0.5, "centered": True}),
    ]:
        python = rpc.RRef(torch.full((2,), 0.5, requires_grad=True))
        cpp = rpc.rpc_sync("sim", "app::make_weight", (3,))
        state = None
        for _ in range(3):
            optimizer = DistributedOptimizer(kind, [python, cpp], **options)
            optimizer.set_max_gradient_norm(10)
            if state:
                optimizer.load_state_dict(state)
            with autograd.context() as context:
                hidden = rpc.rpc_sync("sim", "app::apply_weight", (cpp, torch.full((2,), 2.0)))
                output = rpc.rpc_sync("sim", "app::apply_weight", (python, hidden))
                autograd.backward(context, [output.square().sum()])
                optimizer.step(context)
            state = optimizer.state_dict()
        expected = local_run(functools.partial(kind, **options), 3, max_norm=10)
        torch.testing.assert_close((python.to_here(), cpp.to_here()), expected)

    with pytest.raises(tensorcall.UsageError, match="SGD has no option maximize"):
        DistributedOptimizer(torch.optim.SGD, [cpp], maximize=True)
    with pytest.raises(tensorcall.UsageError, match="whose optimizers are"):
        DistributedOptimizer(torch.optim.NAdam, [cpp])


@with_cpp
def test_a_cpp_optimizer_steps_both_languages():
    cpp = rpc.rpc_sync("sim", "app::train_both", (3,))
    expected = local_run(functools.partial(torch.optim.Adam, lr=0.1), 3)
    torch.testing.assert_close((weight, cpp), expected)
