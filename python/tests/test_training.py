import copy

import numpy
import pytest
import torch
from jobs import in_job
from torch.nn.functional import mse_loss

import tensorcall
from tensorcall import autograd, checkpoint, rpc
from tensorcall.nn import RemoteModule
from tensorcall.optim import DistributedOptimizer
from tensorcall.pipeline import Pipeline, whole


class First(torch.nn.Linear):
    def forward(self, x, scale):
        return super().forward(x) @ scale, x


class Second(torch.nn.Linear):
    def forward(self, hidden, skip, mask, table=None):
        assert table is None or table.shape == (1000,)
        return super().forward(hidden.tanh() + skip) * mask


class Counting(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return super().forward(x)


class Failing(torch.nn.Module):
    def forward(self, x):
        raise KeyError("no such row")


def noisy(width=4):
    layers = torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout()
    return torch.nn.Sequential(*layers)


def copy_of(module):
    return copy.deepcopy(module.module_rref.to_here())


def gradients_in(context_id, module):
    return [autograd.get_gradients(context_id)[p] for p in module.local_value().parameters()]


@pytest.mark.parametrize("recompute", [False, True])
@in_job(3)
def test_a_pipeline_gives_the_loss_and_gradients_of_the_whole_batch(recompute):
    stages = [RemoteModule("worker1", First, (4, 4)), RemoteModule("worker2", Second, (4, 2))]
    first, second = map(copy_of, stages)
    x, y, mask, scale = torch.rand(7, 4), torch.rand(7, 2), torch.rand(7, 1), torch.rand(4, 4)
    output = second(*first(x, scale), mask)
    loss = mse_loss(output, y)
    loss.backward()

    pipeline = Pipeline(stages, micro_batches=3, recompute=recompute)
    side = {"mask": mask, "scale": whole(scale), "table": numpy.ones(1000)}
    torch.testing.assert_close(pipeline(x, **side), output)
    torch.testing.assert_close(pipeline.loss(mse_loss, x, y, **side), loss)
    with autograd.context() as context_id:
        assert pipeline.forward_backward(mse_loss, x, y, **side) == pytest.approx(loss.item())
        for stage, local in zip(stages, (first, second), strict=True):
            found = rpc.rpc_sync(stage.on, gradients_in, (context_id, stage.module_rref))
            torch.testing.assert_close(found, [p.grad for p in local.parameters()])


@in_job()
def test_recomputation_changes_no_buffer():
    stages = [RemoteModule("worker1", Counting) for _ in range(2)]
    x = torch.rand(6, 4)
    with autograd.context():
        Pipeline(stages, micro_batches=3, recompute=True).forward_backward(mse_loss, x, x)
    assert [copy_of(stage).calls for stage in stages] == [3, 3]


@in_job()
def test_a_pipeline_names_what_is_wrong():
    pipeline = Pipeline([RemoteModule("worker1", Counting), RemoteModule("worker0", Failing)], 2)
    x = torch.rand(4, 4)
    with pytest.raises(KeyError, match="no such row"):
        pipeline(x)
    with autograd.context(), pytest.raises(KeyError, match="no such row"):
        pipeline.forward_backward(mse_loss, x, x)
    with pytest.raises(TypeError, match="parameter 'mask'"):
        pipeline(x, mask=x)


def make_run(width=4, optimizer_class=torch.optim.Adam):
    stages = [RemoteModule("worker1", noisy), RemoteModule("worker2", noisy, (width,))]
    model = Pipeline(stages, micro_batches=2)
    optimizer = DistributedOptimizer(optimizer_class, model.remote_parameters(), lr=0.1)
    return {"model": model, "optimizer": optimizer}


def weights_of(model):
    return [copy_of(stage).state_dict() for stage in model.stages]


def train(model, optimizer):
    for _ in range(3):
        with autograd.context() as context_id:
            model.forward_backward(mse_loss, torch.rand(8, 4), torch.rand(8, 4))
            optimizer.step(context_id)
    return weights_of(model)


@in_job(3)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    run = make_run()
    run["optimizer"].set_learning_rate(0.02)
    train(**run)
    checkpoint.save(tmp_path / "run.pt", **run, place=(2, "b"))
    uninterrupted = train(**run)

    resumed = make_run()
    assert checkpoint.load(tmp_path / "run.pt", **resumed) == {"place": (2, "b")}
    torch.testing.assert_close(train(**resumed), uninterrupted, rtol=0, atol=0)
    assert resumed["optimizer"].steps() == 6


@in_job(3)
def test_a_checkpoint_that_is_damaged_or_does_not_fit_changes_nothing(tmp_path):
    path = tmp_path / "run.pt"
    checkpoint.save(path, **make_run(), text="a known string")
    saved = path.read_bytes()

    def check_refused(run, contents, cause):
        path.write_bytes(contents)
        before = weights_of(run["model"])
        with pytest.raises(tensorcall.CheckpointError, match=cause):
            checkpoint.load(path, **run)
        torch.testing.assert_close(weights_of(run["model"]), before, rtol=0, atol=0)

    check_refused(make_run(width=5), saved, r"misshapen.*0\.weight")
    check_refused(make_run(optimizer_class=torch.optim.SGD), saved, "another class")
    check_refused(make_run(), saved.replace(b"known", b"kn0wn"), "damaged")
    check_refused(make_run(), saved[:-100], "not a zip file")


@in_job(1)
def test_a_save_that_fails_leaves_the_earlier_file(tmp_path):
    checkpoint.save(tmp_path / "run.pt", epoch=1)
    with pytest.raises(tensorcall.CheckpointError, match="Failing could be loaded only by running"):
        checkpoint.save(tmp_path / "run.pt", epoch=[Failing()])
    assert checkpoint.load(tmp_path / "run.pt") == {"epoch": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["run.pt"]
