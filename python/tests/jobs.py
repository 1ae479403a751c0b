"""Real groups of processes. They are forks of the test's, so none pays for importing torch."""

import functools
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time

import pytest

from tensorcall import rpc

PATIENCE = 60

# A handler can wait for this until its test opens it.
gate = threading.Event()


def wait_for_gate():
    assert gate.wait(PATIENCE)


def open_gate():
    gate.set()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(size, work, killed=()):
    """Runs `work(rank, init_method)` in that many processes. Those in `killed` must die."""
    with tempfile.TemporaryDirectory() as folder:
        forking = multiprocessing.get_context("fork")
        ranks = [
            forking.Process(target=work, args=(rank, f"file://{folder}/store"))
            for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            running = {process.sentinel: rank for rank, process in enumerate(ranks)}
            while running:
                ended = multiprocessing.connection.wait(running, 2 * PATIENCE)
                assert ended, f"ranks {list(running.values())} hang"
                for rank in map(running.pop, ended):
                    ranks[rank].join()
                    wanted = -signal.SIGKILL if rank in killed else 0
                    if ranks[rank].exitcode != wanted:
                        pytest.fail(f"rank {rank} ended with {ranks[rank].exitcode}", pytrace=False)
        finally:
            for process in ranks:
                if process.pid:
                    process.kill()
                    process.join()


def join(rank, size, init_method, **options):
    settings = rpc.TensorPipeRpcBackendOptions(init_method=init_method, **options)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size, rpc_backend_options=settings)


def in_job(size=2, **options):
    """Runs a test on worker0, while the other workers serve."""

    def decorate(test):
        @functools.wraps(test)
        def run(**fixtures):
            def work(rank, init_method):
                join(rank, size, init_method, **options)
                if rank == 0:
                    test(**fixtures)
                rpc.shutdown()

            run_ranks(size, work)

        return run

    return decorate


def write_script(folder, text, name="script.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return str(folder / name)


def python(*arguments, **environment):
    """Runs a fresh Python, and ends all that it has started."""
    process = subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        output, errors = process.communicate(timeout=5 * PATIENCE)
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        raise
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)


def output_of(*arguments, **environment):
    result = python(*arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout
