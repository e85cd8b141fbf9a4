"""A script with no main guard, in a virtual environment and a console of its own, which meets Ctrl-C."""

import concurrent.futures as cf
import ctypes
import itertools
import os
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil
import pytest

from gpupool import GPUPoolExecutor, TaskInterruptedError
from tests.support.checks import check
from tests.support.faults import wait_until_gone
from tests.support.gates import PATIENCE, Gate, eventually

with open("runs.txt", "a") as runs:
    runs.write("once\n")

kernel = ctypes.WinDLL("kernel32")
# A program started in the background inherits a deafness to Ctrl-C.
kernel.SetConsoleCtrlHandler(None, False)

executor = GPUPoolExecutor(devices="cpu")
worker = executor.submit(os.getpid).result()
gates = (Gate(f"gate{number}") for number in itertools.count())


@check
def the_worker_is_in_the_virtual_environment():
    assert sys.prefix != sys.base_prefix
    assert executor.submit(lambda: (sys.prefix, sys.executable)).result() == (sys.prefix, sys.executable)


@check
def a_program_that_a_task_starts_is_where_it_would_be_from_the_caller():
    def prefixes():
        command = "-c", "import sys; print(sys.prefix)"
        return [subprocess.check_output([python, *command]) for python in (sys.executable, sys._base_executable)]

    assert executor.submit(prefixes).result() == prefixes()


@check
def the_process_that_the_pool_knows_is_the_real_interpreter():
    assert [one.pid for one in executor.stats()] == [worker]
    assert psutil.Process(worker).ppid() == os.getpid()


def assert_undisturbed():
    assert executor.submit(os.getpid).result(PATIENCE) == worker


def ctrl_c():
    """As the console does it: to every process attached to it."""
    assert kernel.GenerateConsoleCtrlEvent(0, 0)


def is_asleep():
    frame = sys._current_frames()[threading.main_thread().ident]
    return any(frame.f_code.co_name in ("_wait_in_slices", "join") for frame, _ in traceback.walk_stack(frame))


def assert_ctrl_c_ends(wait, gate):
    threading.Thread(target=lambda: eventually(is_asleep) and ctrl_c()).start()
    with pytest.raises(KeyboardInterrupt):
        wait()
    # A wait that let nothing in would raise too, once its task had given up at the gate.
    assert not gate.was_given_up_on()


@check
def ctrl_c_leaves_an_idle_pool_alone():
    with pytest.raises(KeyboardInterrupt):
        ctrl_c()
        time.sleep(PATIENCE)
    assert_undisturbed()


@check
def ctrl_c_ends_a_wait_for_a_future_and_leaves_its_task_running():
    gate = next(gates)
    future = executor.submit(gate.hold, "finished")
    gate.wait_for()
    for wait in (future.result, future.exception, lambda: cf.wait([future]), lambda: next(cf.as_completed([future]))):
        assert_ctrl_c_ends(wait, gate)
    gate.open()
    assert future.result() == "finished"


@check
def ctrl_c_while_reading_a_map_stops_that_map_and_nothing_else():
    gate = next(gates)
    results, other = executor.map(gate.hold, range(100)), executor.submit(abs, -1)
    gate.wait_for()
    assert_ctrl_c_ends(lambda: next(results), gate)
    assert (other.result(PATIENCE), len(gate.arrivals())) == (1, 1)
    assert_undisturbed()


@check
def ctrl_c_ends_a_wait_for_a_stream_or_for_run_all():
    gate = next(gates)
    assert_ctrl_c_ends(lambda: executor.run_all(gate.hold), gate)
    assert_ctrl_c_ends(lambda: next(executor.stream(lambda: (yield gate.hold()))), gate)
    assert_undisturbed()


@check
def ctrl_c_ends_a_batched_call():
    gate = next(gates)
    predict = executor.batched(gate.hold)
    assert_ctrl_c_ends(lambda: predict(1), gate)
    gate.open()
    assert predict(2) == 2
    predict.close()


@check
def ctrl_c_during_shutdown_stops_the_work():
    gate = next(gates)
    running, waiting = executor.submit(gate.hold), executor.submit(gate.hold)
    gate.wait_for()
    assert_ctrl_c_ends(executor.shutdown, gate)
    assert isinstance(running.exception(PATIENCE), TaskInterruptedError) and waiting.cancelled()
    wait_until_gone(worker)


@check
def main_ran_once():
    assert Path("runs.txt").read_text() == "once\n"
