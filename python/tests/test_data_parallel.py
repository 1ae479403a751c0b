import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from jobs import free_port, join, run_ranks
from torch.nn.parallel import DistributedDataParallel

from tensorcall import autograd, rpc


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(2))

    def forward(self, x, used):
        return sum(self.branches[n](x) for n in used).square().sum()


@pytest.mark.parametrize(
    "options",
    [
        {"bucket_cap_mb": 1e-5},
        {"gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_context_gets_the_gradients_that_ddp_gives_without_one(options):
    def work(rank, init_method):
        join(rank, 2, init_method)
        dist.init_process_group("gloo", init_method=init_method + "-pg", rank=rank, world_size=2)
        torch.manual_seed(rank)
        model = Branches()
        ours, plain = (DistributedDataParallel(m, **options) for m in (model, copy.deepcopy(model)))
        used = [rank] if "find_unused_parameters" in options else [0, 1]
        for step in range(4):
            # The later steps gather two passes before they average.
            inputs = [torch.rand(2, 3, requires_grad=True) for _ in range(1 if step < 2 else 2)]
            plain.zero_grad()
            for x in inputs:
                with contextlib.nullcontext() if x is inputs[-1] else plain.no_sync():
                    plain(-x, used).backward()
            with autograd.context() as context:
                for x in inputs:
                    with contextlib.nullcontext() if x is inputs[-1] else ours.no_sync():
                        loss = ours(rpc.rpc_sync(1 - rank, torch.neg, (x,)), used)
                        autograd.backward(context, [loss])
                gradients = autograd.get_gradients(context)
            torch.testing.assert_close(
                [gradients[leaf] for leaf in (*ours.parameters(), *inputs)],
                [leaf.grad for leaf in (*plain.parameters(), *inputs)],
            )
            assert all(parameter.grad is None for parameter in ours.parameters())
        rpc.shutdown()

    run_ranks(2, work)


@pytest.mark.parametrize("group_first", [True, False])
def test_a_process_group_can_meet_at_the_same_address(group_first, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))

    def work(rank, _):
        starts = [
            lambda: join(rank, 2, "env://"),
            lambda: dist.init_process_group("gloo", rank=rank, world_size=2),
        ]
        for start in reversed(starts) if group_first else starts:
            start()
        for _ in range(2):
            total = rpc.rpc_sync(1 - rank, torch.ones, (1,))
            dist.all_reduce(total)
            assert total == 2
            rpc.shutdown()
            join(rank, 2, "env://")
        rpc.shutdown()

    run_ranks(2, work)
