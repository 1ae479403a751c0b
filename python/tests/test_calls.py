import collections
import errno
import os
import threading
import traceback

import numpy as np
import pytest
import torch
from jobs import in_job, open_gate, wait_for_gate, wait_until

import tensorcall
from tensorcall import _pickling, rpc

Pair = collections.namedtuple("Pair", "first second")
notes = []


class Box:
    def __init__(self, content):
        self.content = content


class Tagged(torch.Tensor):
    pass


class Refusal(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def echo(value):
    return value


def note(value):
    notes.append(value)


def read_notes():
    return notes


def throw(error):
    raise error


@in_job()
def test_any_callable_runs_on_the_named_worker():
    offset = 10
    assert rpc.rpc_sync("worker1", os.getpid) != os.getpid()
    assert rpc.rpc_sync(0, os.getpid) == os.getpid()
    assert rpc.rpc_sync(np.int64(1), lambda x, *, y: x + y + offset, [1], {"y": 2}) == 13
    assert rpc.rpc_sync(rpc.get_worker_info(1), Box, (5,)).content == 5
    assert rpc.rpc_sync(1, "a,b".split, (",",)) == ["a", "b"]


@in_job()
def test_a_named_function_uses_the_globals_of_its_callee():
    rpc.rpc_sync(1, note, ("there",))
    assert rpc.rpc_sync(1, read_notes) == ["there"]
    assert notes == []


@in_job()
def test_tensors_keep_their_kind_and_identity():
    plain = torch.arange(6.0).reshape(2, 3).t()
    weight = torch.nn.Parameter(torch.ones(2))
    weight.label = "w"
    others = [
        torch.eye(3).to_sparse(),
        torch.empty(2, device="meta"),
        torch.ones(2).as_subclass(Tagged),
        torch.ones(100_000, dtype=torch.bfloat16),
    ]
    pair, (sparse, meta, tagged, large), copy = rpc.rpc_sync(
        1, echo, ((Pair(plain, Box(plain)), others, weight),)
    )
    assert pair.first.equal(plain) and pair.first is pair.second.content
    assert sparse.to_dense().equal(torch.eye(3)) and meta.is_meta and type(tagged) is Tagged
    assert large.equal(others[-1])
    assert type(copy) is torch.nn.Parameter and copy.is_leaf and copy.requires_grad
    assert copy.label == "w"


@in_job()
def test_a_large_tensor_in_shared_memory_travels_and_stays_shared():
    shared = torch.arange(100_000.0).share_memory_()
    assert rpc.rpc_sync(1, echo, (shared,)).equal(shared)
    assert shared.is_shared()


@in_job()
def test_a_computed_tensor_arrives_as_a_leaf_outside_a_context():
    result = rpc.rpc_sync(1, torch.neg, (torch.ones(2, requires_grad=True),))
    assert result.is_leaf and result.requires_grad


@in_job()
def test_tensors_and_arrays_travel_outside_the_pickle():
    frozen = np.arange(50_000.0)
    frozen.flags.writeable = False
    value = Box([torch.ones(50_000), np.asfortranarray(np.ones((300, 200))), frozen, np.arange(3)])
    assert len(_pickling.dumps(value)[0]) < 1000
    copy = rpc.rpc_sync(1, echo, (value,))
    for sent, received in zip(value.content, copy.content, strict=True):
        np.testing.assert_array_equal(sent, received, strict=True)
    copy.content[1][0, 0] = 7
    assert copy.content[1].flags.f_contiguous and value.content[1][0, 0] == 1


@pytest.mark.parametrize("callee", [0, 1])
@in_job()
def test_arguments_are_values(callee):
    tensor, array = torch.ones(1_000_000), np.ones(1_000_000)
    future = rpc.rpc_async(
        callee, lambda *a: (wait_for_gate(), [x.sum() for x in a]), (tensor, array)
    )
    tensor.zero_()
    array.fill(0)
    rpc.rpc_sync(callee, open_gate)
    assert future.wait()[1] == [1_000_000, 1_000_000]


@in_job()
def test_torchscript_functions_and_modules_can_be_sent():
    assert rpc.rpc_sync(1, scripted_double, (torch.ones(1),)) == 2
    module = torch.jit.script(torch.nn.ReLU())
    assert rpc.rpc_sync(1, lambda m: m(torch.tensor(-1.0)), (module,)) == 0


@torch.jit.script
def scripted_double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@in_job(3)
def test_an_exception_arrives_as_itself_with_each_traceback():
    with pytest.raises(Refusal, match=r"^404: gone$") as caught:
        rpc.rpc_sync(1, lambda: rpc.rpc_sync(2, lambda: throw(Refusal(404, "gone"))))
    assert caught.value.code == 404
    text = "".join(traceback.format_exception(caught.value))
    assert "On worker1" in text and "On worker2" in text and "in throw" in text

    with pytest.raises(FileNotFoundError) as missing:
        rpc.rpc_sync(1, open, ("/no/such/file",))
    assert (missing.value.errno, missing.value.filename) == (errno.ENOENT, "/no/such/file")


@in_job()
def test_an_exception_that_cannot_travel_still_tells_what_happened():
    with pytest.raises(ValueError, match="lock"):
        rpc.rpc_sync(1, lambda: throw(ValueError(threading.Lock())))
    with pytest.raises(tensorcall.RemoteError, match="worker1 raised SystemExit: 3"):
        rpc.rpc_sync(1, lambda: throw(SystemExit(3)))
    with pytest.raises(TypeError, match="pickle"):
        rpc.rpc_sync(1, threading.Lock)
    assert rpc.rpc_sync(1, echo, (1,)) == 1


@in_job()
def test_bad_calls_are_refused_by_name():
    with pytest.raises(tensorcall.UsageError, match="no worker is named 'nobody'"):
        rpc.rpc_sync("nobody", echo)
    with pytest.raises(ValueError, match="not a worker's name"):
        rpc.rpc_sync(0.5, echo)
    with pytest.raises(TypeError, match="callable"):
        rpc.rpc_sync(1, 5)
    for timeout in (-2, float("nan")):
        with pytest.raises(ValueError, match="seconds"):
            rpc.rpc_sync(1, echo, (1,), timeout=timeout)
    assert rpc.rpc_sync(1, echo, (1,), timeout=float("inf")) == 1


def test_a_call_needs_a_worker():
    with pytest.raises(RuntimeError, match="call init_rpc first"):
        rpc.rpc_sync("worker1", echo)


@in_job()
def test_a_handler_goes_on_calling_after_its_own_call_has_timed_out():
    def outlive():
        wait_until(tensorcall.this_call.cancelled)
        rpc.rpc_sync(0, note, (tensorcall.this_call.time_left(),))

    with pytest.raises(TimeoutError, match="outlive on worker1") as caught:
        rpc.rpc_sync(1, outlive, timeout=2)
    assert isinstance(caught.value, RuntimeError) and caught.value.worker == "worker1"
    wait_until(lambda: notes == [0])


def descend(depth):
    callee = 1 - rpc.get_worker_info().id
    return depth and 1 + torch.futures.wait_all([rpc.rpc_async(callee, descend, (depth - 1,))])[0]


@in_job(num_worker_threads=1)
def test_handlers_that_wait_leave_the_pool_to_others():
    assert descend(20) == 20


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
    )


@in_job()
def test_modes_follow_a_call():
    with torch.inference_mode(), torch.autocast("cpu"):
        assert rpc.rpc_sync(1, modes) == (False, True, True)
    assert rpc.rpc_sync(1, modes) == (True, False, False)


@in_job(follow_modes=False)
def test_modes_can_stay_with_the_caller():
    with torch.inference_mode(), torch.autocast("cpu"):
        assert rpc.rpc_sync(1, modes) == rpc.remote(1, modes).to_here() == (True, False, False)
        assert modes() == (False, True, True)


local = threading.local()


def count_on_this_thread():
    local.calls = getattr(local, "calls", 0) + 1
    return local.calls


@in_job(num_worker_threads=2)
def test_a_pool_thread_keeps_its_thread_locals():
    assert max(rpc.rpc_sync(1, count_on_this_thread) for _ in range(50)) > 1
