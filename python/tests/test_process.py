"""What a Python program expects of any library: Ctrl-C, a clean exit, and fork."""

import os
import signal
import sys
import threading

import pytest
import torch
from jobs import (
    in_job,
    join,
    open_gate,
    python,
    run_ranks,
    wait_for_gate,
    wait_until,
    write_script,
)

import tensorcall
from tensorcall import autograd, rpc


def interrupt_once_in(function_name):
    """Sends Ctrl-C from a thread, which can look only while the main thread is without the GIL."""
    main = threading.get_ident()

    def is_there():
        frame = sys._current_frames()[main]
        is_ours = frame.f_globals["__name__"].startswith("tensorcall")
        return is_ours and frame.f_code.co_name == function_name

    def watch():
        wait_until(is_there)
        os.kill(os.getpid(), signal.SIGINT)

    sys.setswitchinterval(1000)
    threading.Thread(target=watch).start()


def stuck_in_backward(x):
    y = 2 * x
    y.register_hook(lambda _: wait_for_gate())
    return y


def backward():
    with autograd.context() as context:
        x = torch.tensor(1.0, requires_grad=True)
        autograd.backward(context, [rpc.rpc_sync(1, stuck_in_backward, (x,))])


WAITS = {
    "rpc_sync": ("_call", lambda: rpc.rpc_sync(1, wait_for_gate)),
    "wait": ("wait", lambda: rpc.rpc_async(1, wait_for_gate).wait()),
    "wait_all": ("wait", lambda: torch.futures.wait_all([rpc.rpc_async(1, wait_for_gate)])),
    "to_here": ("to_here", lambda: rpc.remote(1, wait_for_gate).to_here()),
    "local_value": ("local_value", lambda: rpc.remote(0, wait_for_gate).local_value()),
    "barrier": ("_all_gather", lambda: rpc.api._all_gather(None)),
    "backward": ("backward", backward),
}


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_ends_a_wait_and_the_worker_goes_on(name):
    def work(rank, init_method):
        join(rank, 2, init_method)
        if rank == 0:
            function_name, wait = WAITS[name]
            interrupt_once_in(function_name)
            with pytest.raises(KeyboardInterrupt):
                wait()
            open_gate()
            rpc.rpc_sync(1, open_gate)
        wait_for_gate()  # On worker1, this fails if the wait has had to end by itself.
        rpc.shutdown()

    run_ranks(2, work)


def test_ctrl_c_ends_a_start_and_a_stop():
    def work(rank, init_method):
        if rank == 0:
            interrupt_once_in("start")
            with pytest.raises(KeyboardInterrupt):
                join(0, 2, init_method + "-never")
        join(rank, 2, init_method, on_loss=lambda _: open_gate())
        if rank == 0:
            rpc.rpc_sync(1, int)
            interrupt_once_in("shutdown")
            with pytest.raises(KeyboardInterrupt):
                rpc.shutdown()
        else:
            wait_for_gate()

    run_ranks(2, work)


def test_a_shutdown_keeps_to_its_timeout_though_a_handler_never_ends():
    def work(_, init_method):
        join(0, 1, init_method)
        rpc.rpc_async(0, threading.Event.wait, (FOREVER,))
        with pytest.raises(TimeoutError):
            rpc.shutdown(timeout=0.1)

    run_ranks(1, work)


class Forever(threading.Event):
    def __reduce__(self):
        return Forever, ()


FOREVER = Forever()


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("raise ValueError('the end')", 1)])
def test_leaving_without_shutdown_neither_hangs_nor_aborts(ending, code, tmp_path):
    script = f"""
        import asyncio, threading, time, torch
        from tensorcall import autograd, rpc

        running = threading.Semaphore(0)

        def spin():
            running.release()
            while True:
                time.sleep(0.001)

        async def sleep():
            running.release()
            await asyncio.sleep(1000)

        def call_for_ever():
            running.release()
            while True:
                try:
                    rpc.rpc_sync("me", torch.neg, (torch.ones(1),))
                except RuntimeError:
                    pass

        options = rpc.TensorPipeRpcBackendOptions(init_method="file://{tmp_path}/store")
        rpc.init_rpc("me", rank=0, world_size=1, rpc_backend_options=options)
        kept = [rpc.RRef(torch.ones(1)), rpc.remote("me", spin), rpc.rpc_async("me", sleep).then(id)]
        context = autograd.context()
        context.__enter__()
        threading.Thread(target=call_for_ever, daemon=True).start()
        for _ in range(3):
            running.acquire()
        {ending}
    """
    result = python(write_script(tmp_path, script))
    assert result.returncode == code, result.stderr
    assert ("the end" in result.stderr) == bool(code)


class Numbers(torch.utils.data.Dataset):
    def __init__(self):
        self.rref = rpc.remote(1, list)
        self.future = rpc.rpc_async(1, list)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        assert not rpc._is_current_rpc_agent_set()
        for use in (lambda: rpc.rpc_sync(1, list), self.rref.to_here, self.future.wait):
            with pytest.raises(tensorcall.UsageError):
                use()
        if index == 3:
            del self.rref, self.future
        return index


@in_job()
def test_data_loader_workers_can_be_forked():
    numbers = Numbers()
    loader = torch.utils.data.DataLoader(numbers, num_workers=2, multiprocessing_context="fork")
    assert [rpc.rpc_sync(1, int, (batch,)) for batch in loader] == [0, 1, 2, 3]
    assert numbers.rref.to_here() == numbers.future.wait() == []


@in_job()
def test_a_forked_child_can_be_a_worker_of_its_own():
    def work(_, init_method):
        join(0, 1, init_method)
        assert rpc.rpc_sync(0, os.getpid) == os.getpid()
        rpc.shutdown()

    run_ranks(1, work)
    assert rpc.rpc_sync(1, abs, (-1,)) == 1
