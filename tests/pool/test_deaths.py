"""A worker may die at any stage, and only the task that it had started fails."""

import os
import pickle
import shlex
import signal
import sys

import pytest
import torch

from gpupool import GPUPoolError, WorkerCrashedError, current_worker
from tests.support.faults import (
    KILL,
    KILLED,
    KILLED_WORDS,
    OnPickle,
    OnUnpickle,
    die,
    freeze,
    segfault,
    wait_until_gone,
)
from tests.support.forms import SLOWNESS, WINDOWS
from tests.support.skips import needs_fork, needs_fork_server, not_on_windows
from tests.support.tasks import LARGE, SMALL, identity, kept, on_every_worker, shell_holding_the_gil, throw

pytestmark = pytest.mark.also_ray

# How to die, the exit code, what the message must say, and whether a stack can be had.
DEATHS = {
    "kill": (die, KILLED, KILLED_WORDS, False),
    "terminate": (lambda: die(signal.SIGTERM), -signal.SIGTERM, "SIGTERM", False),
    "segfault": (segfault, -signal.SIGSEGV, "SIGSEGV", True),
    "abort": (os.abort, -signal.SIGABRT, "SIGABRT", True),
    "exit": (lambda: os._exit(37), 37, "37", False),
    "exit as if all were well": (lambda: os._exit(0), 0, "0", False),
}
if WINDOWS:
    del DEATHS["terminate"]
    DEATHS["segfault"] = segfault, 0xC0000005, "access violation", True
    DEATHS["abort"] = os.abort, 3, "abort()", True


@pytest.mark.also_windows
@pytest.mark.also_portable
@pytest.mark.parametrize(
    ("death", "exitcode", "named", "has_stack"),
    [
        pytest.param(*row, id=name, marks=pytest.mark.smoke if name == "segfault" else ())
        for name, row in DEATHS.items()
    ],
)
def test_a_death_costs_the_running_task_and_says_how(new_pool, gates, death, exitcode, named, has_stack):
    def doomed_task():
        starts.arrive()
        death()

    def later(x):
        starts.arrive()
        return x.sum().item()

    executor, queued, starts = new_pool(), gates(), gates()
    before = executor.submit(queued.hold, "safe")
    doomed = executor.submit(doomed_task)
    after = [executor.submit(later, torch.ones(size)) for size in [SMALL, LARGE] * 3]
    queued.open()
    error = doomed.exception()
    assert isinstance(error, WorkerCrashedError) and isinstance(error, GPUPoolError)
    assert (error.exitcode, str(error.device)) == (exitcode, "cpu")
    assert "doomed_task" in error.function
    assert all(word in str(error) for word in ("doomed_task", "cpu", named))
    assert not has_stack or "doomed_task" in error.stack
    assert [future.result() for future in [before, *after]] == ["safe", *[SMALL, LARGE] * 3]
    assert len(starts.arrivals()) == 7


def test_the_error_of_a_crash_pickles(new_pool):
    error = new_pool().submit(os._exit, 3).exception()
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.exitcode) == (WorkerCrashedError, str(error), 3)


def test_the_replacement_keeps_the_rank_and_runs_the_initializer(new_pool, gates):
    def initializer(weights):
        kept()["total"] = weights.sum().item()
        weights.zero_()

    def describe():
        return current_worker().rank, kept()["total"], os.getpid()

    executor = new_pool(3, initializer=initializer, initargs=(torch.ones(LARGE),))
    before = sorted(on_every_worker(executor, 3, gates(), describe))
    os.kill(before[1][2], KILL)
    wait_until_gone(before[1][2])
    after = sorted(on_every_worker(executor, 3, gates(), describe))
    assert [worker[:2] for worker in after] == [(rank, LARGE) for rank in range(3)]
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True]


@pytest.mark.also_windows
@pytest.mark.parametrize("value", ["short", "long" * 2_000_000], ids=["idle", "receiving"])
def test_a_task_sent_to_a_worker_that_dies_first_is_sent_again(new_pool, value):
    executor, other = new_pool(), new_pool()
    pid = executor.submit(os.getpid).result()
    freeze(pid)
    futures = [executor.submit(identity, value) for _ in range(3)]
    # A round trip through another pool gives this one time to send.
    other.submit(int).result()
    os.kill(pid, KILL)
    assert [future.result() == value for future in futures] == [True] * 3


@pytest.mark.parametrize(
    "call",
    [(identity, OnUnpickle(die)), (OnPickle, die)],
    ids=["unpickling the argument", "pickling the result"],
)
def test_a_value_that_kills_its_worker_costs_only_its_own_task(new_pool, gate, call):
    executor = new_pool()
    before, doomed, after = executor.submit(gate.hold, 1), executor.submit(*call), executor.submit(abs, -2)
    gate.wait_for()
    gate.open()
    assert isinstance(doomed.exception(), WorkerCrashedError)
    assert (before.result(), after.result()) == (1, 2)


@not_on_windows("it needs a POSIX shell")
def test_a_death_half_way_through_sending_a_result(new_pool, gate):
    executor = new_pool()
    sending, after = executor.submit(lambda: gate.hold("x" * 20_000_000)), executor.submit(abs, -2)
    (pid,) = gate.wait_for()
    # Nothing here can read meanwhile, so the worker fills the channel and blocks. Should the kill come
    # too late for that, the whole result is just as right.
    shell_holding_the_gil(f"touch {shlex.quote(str(gate.folder / 'open'))}; sleep 0.3; kill -9 {pid}")
    assert isinstance(sending.exception(), WorkerCrashedError) or sending.result() == "x" * 20_000_000
    assert isinstance(after.exception(), WorkerCrashedError | None)
    assert after.exception() is None or sending.exception() is None
    assert executor.submit(os.getpid).result() != pid


@pytest.mark.also_portable
@needs_fork
def test_a_death_is_seen_though_the_workers_own_fork_lives_on(new_pool, gate):
    def task():
        if os.fork() == 0:
            try:
                gate.hold()
            finally:
                os._exit(0)
        gate.wait_for()
        die()

    assert isinstance(new_pool().submit(task).exception(timeout=30 * SLOWNESS), WorkerCrashedError)
    wait_until_gone(*gate.arrivals())


@pytest.mark.also_windows
def test_results_outlive_the_worker_that_made_them(new_pool):
    executor = new_pool()
    result = executor.submit(torch.full, (LARGE,), 7.0).result()
    assert isinstance(executor.submit(die).exception(), WorkerCrashedError)
    assert all(got[-1] == 0 for got in executor.map(torch.zeros, [LARGE] * 20))
    assert result.unique().tolist() == [7]


def test_a_map_goes_on_past_crashes_and_its_function_reaches_each_replacement(new_pool):
    table = torch.arange(LARGE)
    results = new_pool(2).map(lambda i: table[i].item() if i % 5 else die(), range(30), return_exceptions=True)
    outcomes = [type(got) if isinstance(got, Exception) else got for got in results]
    assert outcomes == [i if i % 5 else WorkerCrashedError for i in range(30)]


def test_a_crash_during_shutdown_still_lets_the_backlog_finish(new_pool, gate):
    executor = new_pool()
    doomed, after = executor.submit(lambda: gate.hold() or die()), executor.submit(abs, -2)
    executor.shutdown(wait=False)
    gate.open()
    assert (type(doomed.exception()), after.result()) == (WorkerCrashedError, 2)


@pytest.mark.parametrize(
    ("call", "kind"), [((sys.exit, 3), SystemExit), ((throw, KeyboardInterrupt(3)), KeyboardInterrupt)]
)
def test_asking_to_exit_is_only_that_tasks_exception(new_pool, call, kind):
    executor = new_pool()
    pid = executor.submit(os.getpid).result()
    error = executor.submit(*call).exception()
    assert (type(error), error.args) == (kind, (3,))
    assert executor.submit(os.getpid).result() == pid


@pytest.mark.not_on_ray("each device has its own fork server, so two pools do not share one")
@needs_fork_server
def test_a_dead_fork_server_is_replaced(new_pool, gate):
    executor = new_pool()
    server = executor.submit(os.getppid).result()
    running, waiting = executor.submit(gate.hold), executor.submit(abs, -2)
    gate.wait_for()
    os.kill(server, KILL)
    wait_until_gone(server)
    gate.open()
    assert isinstance(running.exception(), WorkerCrashedError | None)
    assert waiting.result() == 2
    assert isinstance(executor.submit(die).exception(), WorkerCrashedError)
    assert executor.submit(os.getppid).result() == new_pool().submit(os.getppid).result() != server
    wait_until_gone(*gate.arrivals())
