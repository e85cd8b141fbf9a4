"""Faults that work in another way on Windows, on as few workers as will show them."""

import os
import subprocess
import threading
import time

import pytest
import torch

from gpupool import GPUPoolExecutor, TaskInterruptedError, TaskTimeoutError, WorkerCrashedError
from tests.support import leaks
from tests.support.faults import stuck_in_c, wait_until_gone
from tests.support.gates import PATIENCE
from tests.support.scripts import SLEEPER
from tests.support.skips import windows_only
from tests.support.tasks import LARGE

pytestmark = [windows_only, pytest.mark.also_windows]


@pytest.fixture(scope="module")
def timed():
    with GPUPoolExecutor(1, task_timeout=3) as executor:
        yield executor


def asleep(gate):
    gate.arrive()
    time.sleep(PATIENCE)


def computing(gate):
    gate.arrive()
    while True:
        torch.ones(100).sum()


def locked(gate):
    gate.arrive()
    threading.Event().wait()


@pytest.mark.smoke
@pytest.mark.parametrize("stuck", [asleep, computing])
def test_an_interrupt_stops_a_task_and_keeps_its_worker(timed, gate, stuck):
    future = timed.submit(stuck, gate)
    pids = gate.wait_for()
    timed.interrupt()
    assert isinstance(future.exception(), TaskInterruptedError)
    assert [timed.submit(os.getpid).result()] == pids


@pytest.mark.smoke
@pytest.mark.parametrize(("stuck", "survives"), [(asleep, True), (computing, True), (locked, False)])
def test_a_task_that_runs_too_long_says_where_it_was(timed, gate, stuck, survives):
    error = timed.submit(stuck, gate).exception()
    assert isinstance(error, TaskTimeoutError)
    assert f"in {stuck.__name__}\n" in error.stack and error.stack.rstrip() in str(error)
    assert ([timed.submit(os.getpid).result()] == gate.arrivals()) == survives


def test_a_worker_that_is_stuck_in_c_is_ended_with_its_children(timed, gate):
    child = timed.submit(lambda: subprocess.Popen(SLEEPER).pid).result()
    assert child in leaks.workers()
    assert isinstance(timed.submit(stuck_in_c, gate).exception(), TaskTimeoutError)
    wait_until_gone(child, *gate.arrivals())


def test_a_status_of_windows_own_is_put_into_words(timed):
    error = timed.submit(os._exit, 0xC00000FD - 2**32).exception()
    assert isinstance(error, WorkerCrashedError)
    assert error.exitcode == 0xC00000FD and "stack overflow" in str(error)


def test_results_sent_just_before_an_exit_arrive_whole():
    def task(i):
        # In shared memory, and more than a pipe holds in the message itself.
        return os.getpid(), torch.full((20 * LARGE,), i), str(i) * 5_000_000

    with GPUPoolExecutor(1, max_tasks_per_child=1) as executor:
        futures = [executor.submit(task, i) for i in (1, 2)]
    pids, tensors, texts = zip(*(future.result(0) for future in futures), strict=True)
    assert len(set(pids)) == 2 and not any(map(leaks.is_alive, pids))
    assert [tensor.unique().tolist() for tensor in tensors] == [[1], [2]]
    assert [text == str(i) * 5_000_000 for i, text in enumerate(texts, 1)] == [True, True]


def test_a_worker_starts_while_stderr_is_being_redirected(new_pool, monkeypatch):
    import msvcrt

    def look_up_then_redirect(fd, look_up=msvcrt.get_osfhandle):
        handle = look_up(fd)
        saved = os.dup(2)
        os.dup2(saved, 2)  # which closes the handle that it had
        os.close(saved)
        return handle

    monkeypatch.setattr(msvcrt, "get_osfhandle", look_up_then_redirect)
    assert new_pool().submit(abs, -1).result() == 1
