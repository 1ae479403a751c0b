import functools
import json
import os
import queue
import signal
import sys

import pytest
import torch
from jobs import PATIENCE, free_port, in_job, join, run_ranks, wait_for_gate, wait_until

import tensorcall
from tensorcall import _tools, rpc


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_peer_is_reported(number):
    def work(rank, init_method):
        losses = queue.Queue()
        join(rank, 2, init_method, on_loss=losses.put, heartbeat_timeout=3)
        if rank == 1:
            wait_for_gate()
        pid = rpc.rpc_sync(1, os.getpid)
        with pytest.raises(tensorcall.PeerLostError, match="worker1 was lost"):
            rpc.rpc_sync(1, signal.raise_signal, (number,))
        loss = losses.get(timeout=PATIENCE)
        assert loss.worker == rpc.WorkerInfo("worker1", 1) and not loss.graceful
        if number == signal.SIGSTOP:
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(tensorcall.PeerLostError):
            rpc.shutdown()
        assert not rpc._is_current_rpc_agent_set()

    run_ranks(2, work, killed=[1])


def test_members_of_a_dynamic_group_come_and_go():
    def work(rank, init_method):
        events = queue.Queue()
        if rank == 0:
            join(0, None, init_method, on_join=events.put, on_loss=events.put)
            seen = [events.get(timeout=PATIENCE) for _ in range(4)]
            assert seen[0] == seen[2] == seen[1].worker == rpc.WorkerInfo("worker1", 1)
            assert seen[1].graceful and seen[3].graceful
            rpc.shutdown()
            return
        for _ in range(2):
            join(1, None, init_method)
            wait_until(lambda: len(rpc.get_workers()) == 2)
            assert rpc.rpc_sync("worker0", abs, (-1,)) == 1
            rpc.shutdown()

    run_ranks(2, work)


def test_rank_and_size_come_from_the_launcher_or_the_address():
    port = free_port()

    def work(rank, _):
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f" TCP://127.0.0.1:{port}?rank={rank}&world_size=2"
        )
        rpc.init_rpc(f"first{rank}", rpc_backend_options=options)
        assert rpc.api._all_gather(rank) == {"first0": 0, "first1": 1}
        rpc.shutdown()
        os.environ.update(
            RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        rpc.init_rpc(f"second{rank}")
        assert [worker.name for worker in rpc.get_workers()] == ["second0", "second1"]
        rpc.shutdown()

    run_ranks(2, work)


def test_a_job_beyond_this_host_is_told_how_to_set_a_token(monkeypatch):
    for name in ("TOKEN", "TOKEN_FILE", "ALLOW_UNAUTHENTICATED"):
        monkeypatch.delenv(f"TENSORCALL_{name}", raising=False)

    def work(*_):
        # The address is one of those for documentation. The error comes before any connection.
        with pytest.raises(tensorcall.UsageError, match="set TENSORCALL_TOKEN"):
            join(0, 2, "tcp://192.0.2.1:29500")
        assert not rpc._is_current_rpc_agent_set()

    run_ranks(1, work)


def test_a_device_map_must_be_one_to_one():
    options = rpc.TensorPipeRpcBackendOptions(device_maps={"worker1": {0: " CUDA:1"}})
    assert options.device_maps == {"worker1": {torch.device("cuda:0"): torch.device("cuda:1")}}
    for pair in ({0: 2}, {1: 1}):
        with pytest.raises(ValueError, match="1-to-1"):
            options.set_device_map("worker1", pair)


def test_a_device_map_reaches_the_library():
    def work(_, init_method):
        with pytest.raises(tensorcall.UsageError, match="cuda:99"):
            join(0, 1, init_method, device_maps={"worker0": {99: 0}})

    run_ranks(1, work)


@in_job()
def test_a_worker_is_started_once_and_not_stopped_by_its_handlers():
    with pytest.raises(tensorcall.UsageError, match="already initialized"):
        rpc.init_rpc("again")
    with pytest.raises(tensorcall.UsageError, match="cannot stop its own worker"):
        rpc.rpc_sync(1, rpc.shutdown)


def run_tool(tool, *arguments):
    sys.argv = ["tool", *arguments]
    return tool()


@pytest.mark.parametrize("sockets_only", [True, False])
def test_status_and_traces_name_the_python_functions(sockets_only, tmp_path, capfd):
    routes = {"_transports": ["uv"], "_channels": ["basic"]} if sockets_only else {}

    def work(rank, init_method):
        join(rank, 2, init_method, trace=tmp_path, **routes)
        if rank == 0:
            rpc.rpc_sync(1, free_port)
            assert run_tool(_tools.status, "--pid", str(os.getpid()), "--details") == 0
        rpc.shutdown()

    run_ranks(2, work)
    status = capfd.readouterr().out
    assert sum("free_port" in line for line in status.splitlines()) == 2
    assert ("socket" in status.lower()) == sockets_only
    run_ranks(1, lambda *_: sys.exit(run_tool(_tools.trace, str(tmp_path))))
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event.get("cat") == "handler"] == ["free_port"]


def test_the_launcher_runs_scripts_and_reports_their_failure(tmp_path, capfd):
    script = tmp_path / "script.py"
    script.write_text("import os, sys; sys.exit(int(sys.argv[2]) * int(os.environ['RANK']))")
    launch = functools.partial(run_tool, _tools.run, "--nproc_per_node", "2")

    def work(*_):
        assert launch(str(script), "--code", "0") == 0
        assert launch(str(script), "--code", "7") == 7
        assert launch("--nnodes", "0", str(script)) == 2
        with pytest.raises(SystemExit):
            launch("--token=secret", str(script))

    run_ranks(1, work)
    assert "secret" not in capfd.readouterr().err
