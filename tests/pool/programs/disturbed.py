"""A caller with few descriptors and no lockable memory, which meets Ctrl-C and forks itself."""

import contextlib
import itertools
import os
import resource
import signal
import sys
import threading
import traceback

import pytest
import torch

from gpupool import GPUPoolExecutor, TaskInterruptedError
from tests.support.checks import check
from tests.support.faults import wait_until_gone
from tests.support.gates import Gate, eventually
from tests.support.tasks import LARGE

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
# A program started in the background inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)

executor = GPUPoolExecutor(devices="cpu")
worker, server = executor.submit(lambda: (os.getpid(), os.getppid())).result()
gates = (Gate(f"gate{number}") for number in itertools.count())


def assert_undisturbed():
    future = executor.submit(lambda x: (os.getpid(), os.getppid(), x.sum().item()), torch.ones(LARGE))
    assert future.result(timeout=20) == (worker, server, LARGE)


def ctrl_c():
    """As a terminal does it: to the whole process group, which this script leads."""
    os.killpg(os.getpid(), signal.SIGINT)


def waiting_in_gpupool():
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
    return any(frame.f_globals["__name__"].startswith("gpupool") for frame, _ in stack)


def ctrl_c_once_waiting():
    threading.Thread(target=lambda: eventually(waiting_in_gpupool) and ctrl_c()).start()


@check
def ctrl_c_leaves_an_idle_pool_alone():
    with pytest.raises(KeyboardInterrupt):
        ctrl_c()
        threading.Event().wait(20)
    assert_undisturbed()


@check
def ctrl_c_while_reading_a_map_stops_that_map_and_nothing_else():
    gate = next(gates)
    results = executor.map(gate.hold, range(100))
    other = executor.submit(abs, -1)
    gate.wait_for()
    with pytest.raises(KeyboardInterrupt):
        ctrl_c_once_waiting()
        next(results)
    assert other.result(timeout=20) == 1
    assert_undisturbed()
    assert len(gate.arrivals()) == 1


def assert_ctrl_c_stops_the_block(press):
    gate = next(gates)
    with pytest.raises(KeyboardInterrupt), GPUPoolExecutor(devices="cpu") as inner:
        running, waiting = inner.submit(gate.hold), inner.submit(gate.hold)
        gate.wait_for()
        press()
    assert isinstance(running.exception(timeout=20), TaskInterruptedError)
    assert waiting.cancelled()
    wait_until_gone(*gate.arrivals())


@check
def ctrl_c_inside_the_block_stops_its_work():
    assert_ctrl_c_stops_the_block(lambda: ctrl_c() or threading.Event().wait(20))


@check
def ctrl_c_while_leaving_the_block_stops_its_work():
    assert_ctrl_c_stops_the_block(ctrl_c_once_waiting)


@contextlib.contextmanager
def forked(action):
    """Run `action` in a fork, and check afterwards that it raised nothing."""
    if (child := os.fork()) == 0:
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    yield
    assert os.waitpid(child, 0)[1] == 0


@check
def using_the_pool_from_a_fork_is_a_clear_error():
    def use():
        for call in (lambda: executor.submit(int), lambda: executor.map(abs, [1])):
            with pytest.raises(RuntimeError, match="fork"):
                call()

    with forked(use):
        pass
    assert_undisturbed()


@check
def a_fork_that_lives_on_keeps_no_pool_alive():
    gate, other = next(gates), GPUPoolExecutor(devices="cpu")
    pid = other.submit(os.getpid).result()
    with forked(gate.hold):
        other.shutdown()
        wait_until_gone(pid)
        gate.open()


@check
def a_data_loader_with_workers_can_feed_a_map():
    loader = torch.utils.data.DataLoader(range(12), batch_size=3, num_workers=2, multiprocessing_context="fork")
    assert [total.item() for total in executor.map(torch.sum, loader, buffersize=2)] == [3, 12, 21, 30]
    assert_undisturbed()


# Outside a check, which would catch the fork's SystemExit before it reached the exit hooks.
held = next(gates)
in_flight = executor.submit(held.hold, "finished")
held.wait_for()
if (exiting := os.fork()) == 0:
    sys.exit(7)


@check
def a_fork_that_exits_normally_neither_waits_for_the_pool_nor_closes_it():
    wait_until_gone(exiting)
    assert os.waitstatus_to_exitcode(os.waitpid(exiting, 0)[1]) == 7
    held.open()
    assert in_flight.result() == "finished"
    assert_undisturbed()


@check
def ten_thousand_results_can_be_kept():
    held.open()
    # Just too large to ride in a message.
    results = list(executor.map(lambda i: torch.full((16_400,), i, dtype=torch.int32), range(10_000)))
    assert [(int(got[0]), int(got[-1])) for got in results] == [(i, i) for i in range(10_000)]
