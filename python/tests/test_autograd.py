import asyncio
import copy

import pytest
import torch
from jobs import in_job, wait_until
from torch.utils.checkpoint import checkpoint

import tensorcall
from tensorcall import autograd, rpc
from tensorcall.nn import RemoteModule
from tensorcall.optim import DistributedOptimizer


class Box:
    def __init__(self, content):
        self.content = content


def gradient_of(leaf, make_loss):
    with autograd.context() as context:
        autograd.backward(context, [make_loss()])
        return autograd.get_gradients(context)[leaf]


async def square_twice(x):
    async def square():
        await asyncio.sleep(0)
        return await rpc.rpc_async(2, torch.square, (x,))

    return sum(await asyncio.gather(square(), square()))


@in_job(3)
def test_gradients_come_back_by_every_way_of_calling():
    x = torch.nn.Parameter(torch.tensor(3.0))
    losses = [
        lambda: rpc.rpc_sync(1, lambda box: Box([2 * box.content**2]), (Box(x),)).content[0],
        lambda: 2 * rpc.remote(1, torch.square, (x,)).to_here(),
        lambda: rpc.remote(1, torch.square, (x,)).rpc_sync().mul(2),
        lambda: rpc.rpc_sync(1, square_twice, (x,)),
        lambda: (
            rpc.rpc_async(1, torch.square, (x,))
            .then(lambda done: rpc.rpc_sync(2, torch.mul, (done.wait(), 2)))
            .wait()
        ),
    ]
    assert [gradient_of(x, loss) for loss in losses] == [12] * len(losses)
    assert x.grad is None
    wait_until(lambda: rpc.rpc_sync(1, rpc.stats)["autograd_contexts"] == 0)


@in_job()
def test_a_module_that_is_sent_carries_its_gradients():
    layer, x = torch.nn.Linear(2, 1), torch.tensor([1.0, 2.0])
    assert gradient_of(layer.weight, lambda: rpc.rpc_sync(1, layer, (x,)).sum())[0].equal(x)


@in_job()
def test_a_result_that_is_not_used_does_not_hold_the_pass_up():
    x = torch.tensor(1.0, requires_grad=True)
    assert gradient_of(x, lambda: (rpc.rpc_sync(1, torch.neg, (x,)), 2 * x)[1]) == 2


@in_job()
def test_backward_from_a_reference():
    x = torch.tensor(3.0, requires_grad=True)
    with autograd.context() as context:
        rpc.remote(1, torch.square, (x,)).backward(context)
        assert autograd.get_gradients(context)[x] == 6
    rpc.RRef(5 * x).backward()
    assert x.grad == 5


class Checkpointed(torch.nn.Linear):
    def forward(self, x, reentrant):
        return checkpoint(
            lambda y: super(Checkpointed, self).forward(y).tanh(), x, use_reentrant=reentrant
        )

    def gradients(self, context):
        return autograd.get_gradients(context)[self.weight], self.weight.grad


@pytest.mark.parametrize("reentrant", [True, False])
@in_job()
def test_activation_checkpointing_fills_the_context(reentrant):
    local, x = Checkpointed(3, 3), torch.rand(3, requires_grad=True)
    remote = rpc.remote(1, copy.copy, (local,))
    local(x, reentrant).sum().backward()
    with autograd.context() as context:
        autograd.backward(context, [remote.rpc_sync().forward(x, reentrant).sum()])
        in_context, own = remote.rpc_sync().gradients(context)
        torch.testing.assert_close(in_context, local.weight.grad)
        torch.testing.assert_close(autograd.get_gradients(context)[x], x.grad)
        assert own is None


def with_failing_hook(x):
    y = 2 * x
    y.register_hook(lambda _: {}["no such key"])
    return y


@pytest.mark.parametrize("worker", [0, 1])
@in_job()
def test_a_hooks_exception_fails_the_pass_with_its_text(worker):
    x = torch.tensor(1.0, requires_grad=True)
    with pytest.raises(tensorcall.RemoteError, match=f"worker{worker}.*KeyError.*no such key"):
        gradient_of(x, lambda: rpc.rpc_sync(worker, with_failing_hook, (x,)))
    assert gradient_of(x, lambda: rpc.rpc_sync(worker, torch.neg, (x,))) == -1


def seeded_layer(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(3, 3)


def spread_model(optimizer_class, **options):
    layers = [RemoteModule(f"worker{n}/cpu", seeded_layer, (n,)) for n in (1, 2)]
    parameters = [rref for layer in layers for rref in layer.remote_parameters()]
    return layers, parameters, DistributedOptimizer(optimizer_class, parameters, **options)


def train(layers, optimizer, x):
    with autograd.context() as context:
        for layer in layers:
            x = layer(x)
        autograd.backward(context, [x.square().sum()])
        optimizer.step(context)


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.NAdam])
@in_job(3)
def test_training_matches_that_in_one_process(optimizer_class):
    def rate(step):
        return 0.1 / (1 + step)

    layers, parameters, optimizer = spread_model(optimizer_class, lr=5.0)
    optimizer.set_schedule(rate)
    optimizer.set_max_gradient_norm(0.5)
    local = torch.nn.Sequential(seeded_layer(1), seeded_layer(2))
    local_optimizer = optimizer_class(local.parameters())
    for step in range(4):
        # The second layer sits one step out, and must not move by its earlier gradient.
        used, x = 1 if step == 2 else 2, torch.rand(4, 3)
        train(layers[:used], optimizer, x)
        local_optimizer.zero_grad()
        local[:used](x).square().sum().backward()
        assert torch.nn.utils.clip_grad_norm_(local.parameters(), 0.5) > 0.5
        local_optimizer.param_groups[0]["lr"] = rate(step)
        local_optimizer.step()
    torch.testing.assert_close([p.to_here() for p in parameters], list(local.parameters()))
    assert all(
        rpc.rpc_sync(p.owner(), lambda p: p.local_value().grad is None, (p,)) for p in parameters
    )


@in_job(3)
def test_an_optimizers_state_can_be_carried_over():
    x = torch.rand(4, 3)
    runs = [spread_model(torch.optim.Adam, lr=0.1) for _ in range(2)]
    for layers, _, optimizer in runs:
        train(layers, optimizer, x)
    resumed = DistributedOptimizer(torch.optim.Adam, runs[1][1], lr=7.0)
    resumed.load_state_dict(runs[1][2].state_dict())
    train(runs[0][0], runs[0][2], x)
    train(runs[1][0], resumed, x)
    assert resumed.steps() == 2
    torch.testing.assert_close(*([p.to_here() for p in run[1]] for run in runs))


@in_job(3)
def test_a_gradient_that_is_not_finite_changes_nothing_under_clipping():
    layers, parameters, optimizer = spread_model(torch.optim.SGD, lr=0.1)
    optimizer.set_max_gradient_norm(1)
    with pytest.raises(tensorcall.UsageError, match="cannot be clipped"):
        train(layers, optimizer, torch.full((3,), torch.nan))
    assert parameters[0].to_here().equal(seeded_layer(1).weight)


@in_job(3)
def test_a_remote_module_can_be_sent_and_follows_its_parents_mode():
    dropout = RemoteModule(" rank:1 / CPU ", torch.nn.Dropout, (1.0,))
    parent, x = torch.nn.Sequential(dropout), torch.ones(1)
    assert rpc.rpc_sync(2, parent, (x,)) == 0
    parent.eval()
    assert dropout.forward_async(x).wait() == 1
    with pytest.raises(ValueError, match="remote_parameters"):
        dropout.parameters()
    with pytest.raises(ValueError, match="is not like"):
        RemoteModule("worker1/", torch.nn.ReLU)
