import pickle
import threading
import time

import pytest
import torch
from jobs import PATIENCE, in_job, open_gate, wait_for_gate, wait_until

import tensorcall
from tensorcall import rpc

freed = []
kept = []


class Witness:
    def __del__(self):
        freed.append(True)


class Journal:
    def __init__(self):
        self.entries = []
        self.writers = 0
        self.meeting = threading.Barrier(3)

    def meet(self):
        return self.meeting.wait(PATIENCE)

    def write(self, entry, padding):
        self.writers += 1
        time.sleep(0)  # This lets another thread in, if one may come.
        self.entries.append((entry, self.writers))
        self.writers -= 1

    def read(self):
        return self.entries


def keep(rref):
    kept.append(rref)


def drop_kept():
    kept.clear()


def was_freed():
    return bool(freed)


def owned(worker):
    return rpc.rpc_sync(worker, rpc.stats)["owned_rrefs"]


@in_job(3)
def test_a_value_lives_while_any_worker_refers_to_it():
    witness = rpc.remote(1, Witness)
    rpc.rpc_sync(2, keep, ({"deep": [witness]},))
    del witness
    wait_until(lambda: rpc.stats()["held_rrefs"] == 0)
    assert not rpc.rpc_sync(1, was_freed)
    rpc.rpc_sync(2, drop_kept)
    wait_until(lambda: rpc.rpc_sync(1, was_freed))


@in_job()
def test_no_way_of_using_a_reference_leaks_it():
    for _ in range(20):
        rref = rpc.remote(1, torch.ones, (2,))
        rref.remote().neg().to_here()
        rpc.rpc_async(1, lambda r: [r], (rref,)).then(lambda done: done.wait()).wait()
        torch.futures.wait_all([rpc.rpc_async(1, rpc.RRef, (rpc.RRef(1),))])
        rpc.rpc_async(1, lambda r: r, (rref,))
        with pytest.raises(TypeError):
            rpc.rpc_sync(1, print, (rref, threading.Lock()))
        with pytest.raises(TypeError):
            rpc.rpc_sync(1, abs, (rref,))
    del rref
    wait_until(lambda: owned(0) == owned(1) == 0)


@in_job()
def test_the_owner_gets_the_value_itself():
    value = []
    mine = rpc.RRef(value)
    assert mine.is_owner() and mine.to_here() is mine.local_value() is value
    theirs = rpc.remote(1, list)
    assert theirs.owner() == rpc.WorkerInfo("worker1", 1) and not theirs.is_owner()
    with pytest.raises(tensorcall.UsageError, match="lives on worker1"):
        theirs.local_value()
    with pytest.raises(tensorcall.UsageError, match="remote call"):
        pickle.dumps(mine)


@in_job(3)
def test_every_use_reports_a_failed_creation():
    broken = rpc.remote(1, int, ("x",))
    for use in (
        broken.to_here,
        broken.rpc_sync().bit_length,
        lambda: broken.remote().bit_length().to_here(),
        lambda: rpc.rpc_sync(1, rpc.RRef.local_value, (broken,)),
        lambda: rpc.rpc_sync(2, rpc.RRef.to_here, (broken,)),
    ):
        with pytest.raises(ValueError, match="invalid literal"):
            use()
    with pytest.raises(RuntimeError, match="cannot pickle"):
        rpc.remote(1, threading.Lock).to_here()


@in_job()
def test_a_fetch_can_time_out_and_be_tried_again():
    slow = rpc.remote(1, wait_for_gate)
    with pytest.raises(TimeoutError):
        slow.to_here(0.01)
    rpc.rpc_sync(1, open_gate)
    assert slow.to_here() is None


@in_job()
def test_methods_run_at_the_same_time():
    journal = rpc.remote(1, Journal)
    meetings = [journal.rpc_async().meet() for _ in range(3)]
    assert sorted(torch.futures.wait_all(meetings)) == [0, 1, 2]


@in_job(3)
def test_turns_keep_the_order_also_for_a_reference_that_was_sent():
    def write_all(journal):
        for n in range(100):
            journal.rpc_async().write(n, torch.empty(0 if n % 10 else 1_000_000))
        return journal.rpc_sync().read()

    journal = rpc.remote(1, Journal).with_turns()
    assert rpc.rpc_sync(2, write_all, (journal,)) == [(n, 1) for n in range(100)]
