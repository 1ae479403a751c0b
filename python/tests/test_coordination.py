"""Streams, queues, names, broadcast and wait_any between Python workers."""

import asyncio
import gc
import itertools
import os
import signal
import threading

import pytest
import torch
from jobs import PATIENCE, in_job, join, open_gate, run_ranks, wait_for_gate, wait_until

import tensorcall
from tensorcall import autograd, rpc

events = []


def get_events():
    return events


def count(end=None):
    try:
        for value in itertools.islice(itertools.count(), end):
            events[:] = [value]
            yield value
    finally:
        events.append("closed")


def fail_after(end):
    yield from range(end)
    raise KeyError("dry")


async def count_slowly(end, queue=None):
    try:
        for value in range(end):
            yield await rpc.rpc_async(0, abs, (-value,))
        if queue is not None:
            yield await queue.pop_async()
        raise KeyError("dry")
    finally:
        events.append("closed")


def is_closed():
    return rpc.rpc_sync(1, get_events)[-1:] == ["closed"]


@in_job()
def test_a_stream_gives_its_values_and_then_its_exception():
    assert list(rpc.rpc_stream(1, count, (1000,))) == list(range(1000))
    assert list(rpc.rpc_stream(0, list, ([None, "a"],))) == [None, "a"]
    for generator in (fail_after, count_slowly):
        stream, seen = rpc.rpc_stream(1, generator, (300,)), []
        with pytest.raises(KeyError, match="dry"):
            seen.extend(stream)
        assert (seen, list(stream)) == (list(range(300)), [])
    with pytest.raises(TypeError, match="needs a generator"):
        next(rpc.rpc_stream(1, abs, (1,)))
    stream = rpc.rpc_stream(1, lambda: iter([1, threading.Lock()]))
    assert next(stream) == 1
    with pytest.raises(TypeError, match="cannot pickle"):
        next(stream)


@in_job()
def test_a_reader_holds_the_generator_back_and_closes_it():
    stream = rpc.rpc_stream(1, count)
    assert next(stream) == 0
    wait_until(lambda: rpc.rpc_sync(1, rpc.stats)["busy_threads"] == 1)
    assert rpc.rpc_sync(1, get_events)[0] <= 3 * 256 + 2
    del stream
    wait_until(is_closed)

    rpc.rpc_sync(1, lambda: get_events().clear())
    queue = rpc.Queue(1)
    with rpc.rpc_stream(1, count_slowly, (1, queue)) as stream:
        assert next(stream) == 0
    wait_until(is_closed)
    queue.push("kept")
    assert queue.pop() == "kept"
    wait_until(lambda: rpc.rpc_sync(1, rpc.stats)["open_streams"] == 0)


def after_gate():
    yield "first"
    wait_for_gate()
    yield "second"


@in_job()
def test_async_for_loses_nothing_to_a_cancelled_wait():
    async def read():
        stream = rpc.rpc_stream(1, after_gate)
        assert await anext(stream) == "first"
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        await rpc.rpc_async(1, open_gate)
        return [word async for word in stream]

    assert asyncio.run(read()) == ["second"]
    with pytest.raises(tensorcall.TimeoutError):
        list(rpc.rpc_stream(1, count_slowly, (0, rpc.Queue(1)), timeout=0.05))


class Powers:
    def of(self, x, end):
        power = x.clone()
        for _ in range(end):
            yield power
            power = power * x

    def refill(self):
        buffer = torch.zeros(2)
        with torch.no_grad():
            for _ in range(400):
                yield buffer.add_(1), torch.is_grad_enabled()


@in_job()
def test_a_methods_stream_has_values_gradients_and_its_own_modes():
    for powers in (rpc.remote(1, Powers), rpc.remote(1, Powers).with_turns()):
        x = torch.full((2,), 2.0, requires_grad=True)
        with autograd.context() as context:
            values = list(powers.rpc_stream().of(x, 3))
            autograd.backward(context, [(values[0] + values[2]).sum()])
            assert autograd.get_gradients(context)[x].tolist() == [13, 13]
        seen = [(int(buffer[0]), mode) for buffer, mode in powers.rpc_stream().refill()]
        assert seen == [(value, False) for value in range(1, 401)]


@in_job()
def test_a_queue_is_bounded_and_closes():
    queue = rpc.rpc_sync(1, rpc.Queue, (2,))
    item = {"weights": torch.ones(1 << 16), "where": rpc.RRef(5)}
    queue.push(item)
    item["weights"].zero_()
    queue.push_async(None).wait()
    with pytest.raises(tensorcall.TimeoutError, match="was not stored") as full:
        queue.push(3, timeout=0.01)
    assert (full.value.may_have_been_stored, queue.size()) == (False, 2)
    waiting = queue.push_async(4)
    queue.close()
    with pytest.raises(tensorcall.QueueClosedError):
        waiting.wait()
    first = queue.pop()
    assert (first["weights"].sum(), first["where"].local_value()) == (1 << 16, 5)
    assert queue.pop_async().wait() is None
    with pytest.raises(tensorcall.QueueClosedError):
        queue.pop()
    with pytest.raises(tensorcall.UsageError, match="capacity"):
        rpc.Queue(0)


@in_job()
def test_a_pop_that_is_given_up_takes_nothing():
    queue = rpc.rpc_sync(1, rpc.Queue, (1000,))
    with pytest.raises(tensorcall.TimeoutError, match="no item was taken"):
        queue.pop(timeout=0.01)

    async def never_start():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(queue.pop_async(), 0)

    asyncio.run(never_start())
    gc.collect()

    def interrupt():
        wait_until(lambda: rpc.stats()["pending_calls"] > 0)
        os.kill(os.getpid(), signal.SIGINT)

    wait_until(lambda: rpc.stats()["pending_calls"] == 0)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        queue.pop(timeout=PATIENCE)

    async def pop_all():
        items = []
        for attempt in itertools.count():
            if len(items) == 300:
                return items
            task = asyncio.ensure_future(queue.pop_async())
            await asyncio.sleep(0)
            if attempt % 2:
                # The item has come, and the task has yet to hear of it.
                wait_until(lambda: rpc.stats()["pending_calls"] == 0)
                task.cancel()
            try:
                items.append(await task)
            except asyncio.CancelledError:
                pass

    for item in range(300):
        queue.push(item)
    unread = [queue.pop_async(), queue.pop_async()]
    wait_until(lambda: all(future.done() for future in unread))
    del unread[0]
    del unread[0]
    assert queue.size() == 300
    assert asyncio.run(pop_all()) == list(range(300))


def publish_queue():
    wait_for_gate()
    rpc.publish("numbers", rpc.Queue(1, int))


@in_job()
def test_names_are_waited_for_and_checked():
    rpc.rpc_async(1, publish_queue)
    with pytest.raises(tensorcall.TimeoutError, match="publish 'numbers'"):
        rpc.lookup("numbers", timeout=0.01)
    rpc.rpc_async(1, open_gate)
    rpc.lookup("numbers").push(4)
    assert rpc.lookup("numbers", rpc.Queue[int]).pop() == 4
    for wrong in (rpc.RRef, rpc.Queue[str]):
        with pytest.raises(tensorcall.ProtocolError, match="queue<i64>"):
            rpc.lookup("numbers", wrong)
    with pytest.raises(tensorcall.UsageError, match="worker1 has published 'numbers'"):
        rpc.publish("numbers", rpc.RRef([]))
    rpc.rpc_sync(1, rpc.unpublish, ("numbers",))
    rpc.publish("numbers", rpc.RRef([1, 2]))
    assert rpc.rpc_sync(1, lambda: rpc.lookup("numbers", rpc.RRef).rpc_sync().pop()) == 2
    assert rpc.wait_for_worker("worker1").id == 1
    with pytest.raises(TypeError, match="only an RRef or a Queue"):
        rpc.publish("list", [])


class Counted:
    picklings = 0

    def __reduce__(self):
        Counted.picklings += 1
        return Counted, ()


def spoil(weights, _):
    total = int(weights.sum())
    weights.zero_()
    return total + rpc.get_worker_info().id


@in_job(3)
def test_broadcast_pickles_once_and_wait_any_finds_the_first():
    weights = torch.ones(1 << 16)
    replies = rpc.broadcast(rpc.get_workers(), spoil, (weights, Counted()))
    assert torch.futures.wait_all(replies) == [(1 << 16) + rank for rank in range(3)]
    assert (Counted.picklings, weights.sum()) == (1, 1 << 16)
    with pytest.raises(TypeError, match="not the str"):
        rpc.broadcast("worker1", list)

    waits = rpc.broadcast([1, "worker2"], wait_for_gate)
    assert rpc.wait_any(waits, timeout=0) is rpc.wait_any(waits, timeout=0.01) is None
    rpc.rpc_async(2, open_gate)
    assert rpc.wait_any(waits) == 1
    rpc.rpc_sync(1, open_gate)


def test_a_broadcast_by_name_fails_only_the_futures_of_the_dead():
    def double(number: int) -> int:
        return 2 * number

    def work(rank, init_method):
        rpc.export("double")(double)
        join(rank, 2, init_method)
        if rank == 1:
            threading.Event().wait()
        with pytest.raises(tensorcall.PeerLostError):
            rpc.rpc_sync(1, signal.raise_signal, (signal.SIGKILL,))
        (alone,) = rpc.broadcast([1], "double", (2,))
        dead, alive = rpc.broadcast([1, 0], "double", (2,))
        assert alive.wait() == 4
        for future in (alone, dead):
            with pytest.raises(tensorcall.PeerLostError):
                future.wait()
        rpc.shutdown(graceful=False)

    run_ranks(2, work, killed=[1])
