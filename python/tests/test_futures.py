import asyncio
import gc
import threading

import pytest
import torch
from jobs import PATIENCE, in_job, open_gate, wait_for_gate, wait_until

import tensorcall
from tensorcall import rpc

started = []


def fail():
    raise KeyError("missing")


@in_job()
def test_callbacks_chain_to_any_length():
    future = rpc.rpc_async(1, wait_for_gate).then(lambda _: 0)
    for _ in range(3000):
        future = future.then(lambda done: done.wait() + 1)
    assert not future.done()
    with pytest.raises(tensorcall.UsageError, match="not done"):
        future.value()
    rpc.rpc_sync(1, open_gate)
    assert future.wait() == 3000


@in_job()
def test_a_callback_of_a_done_future_runs_at_once():
    for _ in range(20_000):  # The pool completes the future at about the same time.
        future, seen = rpc.rpc_async(1, list), []
        assert future.wait() is future.wait()
        future.add_done_callback(seen.append)
        assert seen == [future]


@in_job()
def test_torchs_own_code_can_wait():
    own = torch.futures.Future()
    own.set_result("own")
    assert torch.futures.wait_all([own, rpc.rpc_async(1, abs, (-2,))]) == ["own", 2]
    assert torch.jit.wait(rpc.rpc_async(1, abs, (-3,))) == 3
    with pytest.raises(KeyError, match="missing"):
        torch.futures.wait_all([own, rpc.rpc_async(1, fail)])


@in_job()
def test_wait_all_ends_with_the_first_failure():
    with pytest.raises(KeyError):
        torch.futures.wait_all([rpc.rpc_async(1, wait_for_gate), rpc.rpc_async(1, fail)])
    rpc.rpc_sync(1, open_gate)


def wait_for_cancellation():
    rpc.rpc_sync(0, note_start)
    wait_until(tensorcall.this_call.cancelled)
    rpc.rpc_sync(0, open_gate)


def note_start():
    started.append(True)


@in_job()
def test_a_running_handler_hears_of_its_cancellation():
    future = rpc.rpc_async(1, wait_for_cancellation)
    wait_until(lambda: started)
    assert future.cancel() and not future.cancel()
    with pytest.raises(tensorcall.CancelledError):
        future.wait()
    wait_for_gate()


@in_job()
def test_futures_can_be_awaited():
    async def main():
        assert await asyncio.gather(*(rpc.rpc_async(1, abs, (-n,)) for n in range(3))) == [0, 1, 2]
        with pytest.raises(KeyError):
            await rpc.rpc_async(1, fail)
        future = rpc.rpc_async(1, wait_for_gate)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(future, 0.01)
        with pytest.raises(tensorcall.CancelledError):
            future.wait()

    asyncio.run(main())
    rpc.rpc_sync(1, open_gate)


class Meeting:
    def __init__(self):
        self.arrived = 0
        self.is_full = asyncio.Event()

    async def attend(self, size):
        self.arrived += 1
        if self.arrived == size:
            self.is_full.set()
        mode = self.arrived % 2 == 0
        with torch.set_grad_enabled(mode):
            await self.is_full.wait()
            return torch.is_grad_enabled() == mode

    async def leave(self):
        raise SystemExit(1)


@in_job(num_worker_threads=1)
def test_async_handlers_hold_no_thread_and_keep_their_own_modes():
    meeting = rpc.remote(1, Meeting)
    with pytest.raises(tensorcall.RemoteError, match="SystemExit"):
        meeting.rpc_sync().leave()
    assert all(torch.futures.wait_all([meeting.rpc_async().attend(50) for _ in range(50)]))
    with pytest.raises(tensorcall.UsageError, match="async def"):
        meeting.with_turns().rpc_sync().attend(1)


@rpc.functions.async_execution
def answer_later(outcome):
    future = torch.futures.Future()
    finish = future.set_exception if isinstance(outcome, Exception) else future.set_result
    threading.Thread(target=finish, args=(outcome,)).start()
    return future


@in_job()
def test_async_execution_gives_the_futures_outcome():
    assert rpc.rpc_sync(1, answer_later, (1,)) == rpc.remote(1, answer_later, (1,)).to_here() == 1
    with pytest.raises(IndexError):
        rpc.rpc_sync(1, answer_later, (IndexError(),))
    with pytest.raises(RuntimeError, match="must return a torch.futures.Future"):
        rpc.rpc_sync(1, rpc.functions.async_execution(lambda: 1))


@rpc.functions.batched(max_size=4, max_delay=PATIENCE)
def scale(rows, factor):
    return {"scaled": rows * factor, "batch": len(rows)}


class Policy:
    freed = False

    def __init__(self):
        self.act = rpc.Batcher(self.choose, max_size=2, max_delay=PATIENCE)

    def choose(self, states):
        return states.argmax(1)

    def __del__(self):
        Policy.freed = True


@in_job()
def test_alike_calls_run_as_one_batch():
    calls = [(torch.full((2,), float(n)), n % 2) for n in range(8)]
    results = torch.futures.wait_all([rpc.rpc_async(1, scale, call) for call in calls])
    for (row, factor), result in zip(calls, results, strict=True):
        assert result["scaled"].equal(row * factor) and result["batch"] == 4

    policy = rpc.remote(1, Policy)
    assert torch.futures.wait_all([policy.rpc_async().act(row) for row in torch.eye(2)]) == [0, 1]
    del policy
    wait_until(lambda: rpc.rpc_sync(1, lambda: (gc.collect(), Policy.freed)[1]))
