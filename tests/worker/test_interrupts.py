"""Interrupts that land where they could do lasting harm."""

import contextlib
import importlib
import os
import signal
import threading
import time

import pytest

from gpupool import TaskInterruptedError, report
from tests.support.forms import SLOWNESS
from tests.support.gates import eventually
from tests.support.skips import not_on_windows


def test_an_interrupt_waits_for_an_import_to_finish(new_pool, gate, tmp_path, monkeypatch):
    source = f"from tests.support.gates import *\nPath({str(gate.folder)!r}, 'at-1-1').touch()\n"
    source += f"eventually(Path({str(gate.folder)!r}, 'open').exists)\n"
    (tmp_path / "slow_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def task():
        importlib.import_module("slow_import")
        threading.Event().wait()

    executor = new_pool()
    future = executor.submit(task)
    gate.wait_for()
    executor.interrupt()
    gate.open()
    assert isinstance(future.exception(), TaskInterruptedError)
    assert executor.submit(lambda: "slow_import" in importlib.sys.modules).result()


def test_a_future_whose_lock_is_held_does_not_stop_the_others(new_pool, gate):
    executor = new_pool()
    stuck, other = executor.submit(gate.hold, 1), executor.submit(int, 2)
    with stuck._condition:  # as Ctrl-C inside `wait` leaves it
        gate.open()
        assert other.result(timeout=30 * SLOWNESS) == 2
    assert stuck.result(timeout=30 * SLOWNESS) == 1


def test_a_tasks_thread_finishes_before_its_worker_ends(new_pool, tmp_path):
    executor = new_pool()
    executor.submit(lambda: threading.Timer(0.2, (tmp_path / "written").touch).start()).result()
    executor.shutdown()
    assert (tmp_path / "written").exists()


def restore_every_handler():
    """As Lightning does after each run. Python knows of no handler that was set from C, so that undoes those."""
    for number in signal.valid_signals():
        with contextlib.suppress(OSError, TypeError, ValueError):
            signal.signal(number, signal.getsignal(number))
    time.sleep(0.01)  # a quicker task is not taken to have run such a library


@pytest.mark.also_portable
def test_a_task_that_restores_every_handler_harms_no_interrupt_and_no_later_stack(new_pool, gate):
    executor = new_pool()
    future = executor.submit(lambda: restore_every_handler() or gate.hold())
    (pid,) = gate.wait_for()
    future.interrupt(grace=60)
    assert executor.submit(os.getpid).result() == pid
    assert "in hold" in executor.options(task_timeout=0.1).submit(gate.hold).exception().stack


@pytest.mark.contract
def test_a_task_with_its_own_handler_of_sigint_is_left_to_stop_itself(solo):
    def train():
        signals = []
        signal.signal(signal.SIGINT, lambda number, _: signals.append(number))
        report(step=0)
        eventually(lambda: signals)
        print("stopping")
        report(step=1)
        time.sleep(0.01)

    future = solo.submit(train)
    next(future.reports())
    future.interrupt(grace=60)
    assert list(future.reports()) == [{"step": 0}, {"step": 1}]
    assert isinstance(future.exception(), TaskInterruptedError) and future.exception().__cause__ is None


@not_on_windows("a wait in C costs the worker there")
@pytest.mark.also_portable
def test_an_interrupt_that_comes_during_the_dump_of_the_stack_still_ends_a_system_call(solo):
    def wait(depth):
        """A deep stack takes long to dump."""
        if depth:
            return wait(depth - 1)
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0) as pipe, open(writer, "wb"):
            report()
            pipe.read(1)

    pid = solo.submit(os.getpid).result()
    for _ in range(100):
        future = solo.submit(wait, 90)
        next(future.reports())
        time.sleep(0.002)  # for it to reach the call, which nothing shows
        future.interrupt(grace=5)
        assert isinstance(future.exception(), TaskInterruptedError)
        assert solo.submit(os.getpid).result() == pid
