"""Programs that were written for torch, in fresh Pythons."""

import os
import re
from pathlib import Path

import torch
from jobs import free_port, output_of, python, write_script

import tensorcall

ROOT = Path(__file__).parents[2]

# It names only torch. A handler that sees `calls` shows that `__main__` was not sent by value.
PROGRAM = """
    import os, sys, torch
    import torch.distributed.autograd as dist_autograd
    import torch.distributed.rpc as rpc
    from torch.distributed.nn import RemoteModule
    from torch.distributed.optim import DistributedOptimizer
    from torch.distributed.rpc import RRef

    calls = []

    def count():
        calls.append(torch.is_grad_enabled())
        return calls

    def work(rank):
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
        if rank == 0:
            with torch.no_grad():
                assert [rpc.rpc_sync(1, count), rpc.rpc_sync(1, count)] == [[True], [True, True]]
            layer = RemoteModule("worker1", torch.nn.Linear, (1, 1))
            assert isinstance(layer.module_rref, torch._C._distributed_rpc.PyRRef)
            optimizer = DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=1)
            with dist_autograd.context() as context:
                dist_autograd.backward(context, [layer(torch.ones(1)).sum()])
                optimizer.step(context)
            used = RRef, RemoteModule, DistributedOptimizer, dist_autograd.context, rpc.rpc_sync
            print({name.__module__.partition(".")[0] for name in used}, sys.argv[1:])
        rpc.shutdown()
"""
SPAWNS = """
    if __name__ == "__main__":
        torch.multiprocessing.spawn(work, nprocs=2)
"""


def meeting():
    return {"MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port())}


def test_a_script_runs_unchanged_and_so_do_its_spawned_children(tmp_path):
    script = write_script(tmp_path, PROGRAM + SPAWNS)
    output = output_of("-um", "tensorcall", script, "-m", "x", **meeting())
    assert output == "{'tensorcall'} ['-m', 'x']\n"


def test_the_replacement_reaches_torchruns_workers(tmp_path):
    script = write_script(tmp_path, PROGRAM + "\n    work(int(os.environ['RANK']))")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    output = output_of("-m", "tensorcall", *torchrun, f"--master-port={free_port()}", script)
    assert output == "{'tensorcall'} []\n"


def test_the_replacement_reaches_names_that_were_imported_before_it(tmp_path):
    late = """
    if __name__ == "__main__":
        import multiprocessing, tensorcall
        tensorcall.replace_torch_rpc()
        child = multiprocessing.get_context("forkserver").Process(target=work, args=(1,))
        child.start()
        work(0)
        child.join()
    """
    assert output_of(write_script(tmp_path, PROGRAM + late), **meeting()) == "{'tensorcall'} []\n"


def test_it_works_on_a_torch_that_has_no_rpc(tmp_path):
    remove = """
    import sys, torch, torch.distributed
    gone = ("torch.distributed.rpc", "torch.distributed.autograd", "torch._C._distributed_rpc")
    for name in [name for name in sys.modules if name.startswith(gone)]:
        sys.modules[name] = None
    sys.modules["torch.distributed.optim.optimizer"] = None
    del torch.distributed.rpc, torch._C._distributed_rpc, torch._C._rpc_init
    import tensorcall
    tensorcall.replace_torch_rpc()
    """
    forks = "\n    torch.multiprocessing.start_processes(work, nprocs=2, start_method='fork')"
    script = write_script(tmp_path, remove + PROGRAM + forks)
    assert output_of(script, **meeting()) == "{'tensorcall'} []\n"


def test_a_script_comes_before_torch_and_after_the_systems_sitecustomize(tmp_path):
    write_script(tmp_path, "print('site')", "sitecustomize.py")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    code = "import sys; print('torch' in sys.modules); sys.exit(3)"
    result = python("-m", "tensorcall", "-c", code, PYTHONPATH=path)
    assert (result.returncode, result.stdout.split()[-2:]) == (3, ["site", "False"])
    assert python("-m", "tensorcall").returncode == 2


def test_another_torch_is_refused_at_import(tmp_path):
    (tmp_path / "torch").mkdir()
    write_script(tmp_path / "torch", "", "__init__.py")
    write_script(tmp_path / "torch", "__version__ = '2.99.0'", "version.py")
    result = python("-c", f"import sys; sys.path.insert(0, '{tmp_path}'); import tensorcall")
    assert f"built with torch {torch.__version__}, and torch 2.99.0 is installed" in result.stderr


def test_pip_and_cmake_give_the_same_version():
    assert f'\nversion = "{tensorcall.__version__}"\n' in (ROOT / "pyproject.toml").read_text()


def test_the_readmes_program_prints_what_it_says(tmp_path):
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    launch = "import sys, tensorcall._tools as tools; sys.exit(tools.run())"
    script = write_script(tmp_path, program)
    assert output_of("-c", launch, "--nproc-per-node", "2", script) == "tensor(42.)\n"


def test_the_example_reaches_its_target():
    assert "Solved" in output_of(str(ROOT / "examples/gym_cartpole/main.py"))
