"""`retries` and `task_timeout`."""

import concurrent.futures as cf
import os
import time

import pytest
import torch

from gpupool import GPUPoolError, TaskTimeoutError, WorkerCrashedError
from tests.support.faults import die, fail_at_first, stubborn, stuck_in_c, wait_until_gone
from tests.support.forms import WINDOWS
from tests.support.gates import unread_until_asked, wait_until_sent
from tests.support.tasks import LARGE, identity, throw

pytestmark = pytest.mark.also_ray

# Tasks that must not time out get this long, which leaves room for a busy machine.
LIMIT = 1.0


def outcomes(results):
    return [type(got) if isinstance(got, Exception) else got for got in results]


@pytest.mark.parametrize(
    "arguments", [{"retries": -1}, {"retries": 1.5}, {"task_timeout": 0}, {"task_timeout": "1"}], ids=str
)
def test_a_bad_setting_is_refused_at_once(new_pool, arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        new_pool(**arguments)


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize(
    ("failure", "kind"),
    [(die, WorkerCrashedError), (lambda: throw(torch.OutOfMemoryError("full")), torch.OutOfMemoryError)],
    ids=["crash", "out of memory"],
)
def test_a_task_gets_exactly_its_retries(new_pool, gates, failure, kind, retries):
    executor, hopeless = new_pool(2, retries=retries), gates()
    failing = executor.submit(fail_at_first, hopeless, 99, failure)
    assert executor.submit(fail_at_first, gates(), retries, failure).result() == retries + 1
    assert type(failing.exception()) is kind
    executor.shutdown()
    assert len(hopeless.arrivals()) == retries + 1


def test_a_failure_that_is_read_only_after_an_interrupt_is_not_retried(new_pool, gates):
    executor, first, second = new_pool(retries=1), gates(), gates()
    failing = executor.submit(lambda: first.hold() or throw(torch.OutOfMemoryError("full")))
    behind = executor.submit(second.hold)
    first.wait_for()
    wait_until_sent(executor, behind)
    with unread_until_asked(executor):
        first.open()
        second.wait_for()
        executor.interrupt()
    assert type(failing.exception()) is torch.OutOfMemoryError
    executor.shutdown()
    assert len(first.arrivals()) == 1


@pytest.mark.parametrize(("retries", "ending"), [(0, "to have such a task run again."), (1, "It was tried 2 times.")])
def test_a_crash_suggests_retries_only_for_a_task_that_had_none(new_pool, retries, ending):
    message = str(new_pool(retries=retries).submit(os._exit, 7).exception())
    assert message.endswith(ending)
    assert ("Pass retries=" in message) == (retries == 0)


def test_a_crash_says_that_it_took_a_whole_chunk(new_pool):
    errors = new_pool().map(os._exit, [7] * 4, chunksize=3, return_exceptions=True)
    assert ["a chunk of 3 items" in str(error) for error in errors] == [True, True, True, False]


@pytest.mark.parametrize("error", [RuntimeError("ordinary"), TimeoutError(), SystemExit(1)], ids=repr)
def test_an_ordinary_exception_is_never_retried(new_pool, gate, error):
    future = new_pool(retries=3).submit(fail_at_first, gate, 1, lambda: throw(error))
    assert type(future.exception()) is type(error)
    assert len(gate.arrivals()) == 1


@pytest.mark.also_windows
@pytest.mark.parametrize("failure", [die, lambda: throw(torch.OutOfMemoryError())], ids=["crash", "memory"])
def test_a_retry_gets_the_arguments_as_they_were_submitted(new_pool, gate, failure):
    def task(x):
        x += 1
        fail_at_first(gate, 1, failure)
        return x

    assert new_pool(retries=1).submit(task, torch.zeros(LARGE)).result().unique().tolist() == [1]


def test_tasks_behind_a_crash_spend_none_of_their_retries(new_pool, gates):
    executor = new_pool(retries=1)
    futures = [executor.submit(fail_at_first, gates(), 1, die) for _ in range(5)]
    assert [future.result() for future in futures] == [2] * 5


@pytest.mark.smoke
@pytest.mark.also_portable
@pytest.mark.parametrize(
    ("stuck", "survives"),
    [(lambda _: time.sleep(60), True), (stubborn, False), (stuck_in_c, False)],
    ids=["asleep", "stubborn", "in C"],
)
def test_a_task_that_runs_too_long_is_stopped_and_says_where_it_was(new_pool, gate, stuck, survives):
    def slow_task():
        stuck(gate)

    executor = new_pool(task_timeout=LIMIT)
    before, slow, after = map(executor.submit, [os.getpid, slow_task, os.getpid])
    error = slow.exception()
    assert isinstance(error, TaskTimeoutError) and isinstance(error, GPUPoolError)
    assert not isinstance(error, TimeoutError | cf.TimeoutError)
    assert (error.timeout, str(error.device)) == (LIMIT, "cpu")
    assert all("slow_task" in text for text in (error.function, str(error)))
    # On Windows, the thread that takes the stack needs the GIL.
    assert "slow_task" in error.stack or (WINDOWS and stuck is stuck_in_c)
    assert (after.result() == before.result()) == survives
    if not survives:
        wait_until_gone(before.result())


def test_only_running_time_counts(new_pool):
    executor = new_pool(task_timeout=LIMIT, initializer=time.sleep, initargs=(1.1 * LIMIT,))
    assert list(executor.map(time.sleep, [LIMIT / 5] * 6)) == [None] * 6


def test_a_time_out_is_retried_with_its_whole_chunk(new_pool, gates):
    def task(i):
        return fail_at_first(attempts[i], i == 1, lambda: time.sleep(60))

    attempts = [gates() for _ in range(4)]
    assert list(new_pool(retries=1, task_timeout=LIMIT).map(task, range(4), chunksize=2)) == [2, 2, 1, 1]


def test_in_a_chunk_an_error_costs_its_item_and_a_crash_costs_the_chunk(new_pool):
    def task(i):
        return throw(KeyError(i)) if i == 1 else die() if i == 4 else i

    results = new_pool().map(task, range(8), chunksize=3, return_exceptions=True)
    assert outcomes(results) == [0, KeyError, 2, *[WorkerCrashedError] * 3, 6, 7]


def test_a_time_limit_does_not_disturb_quick_tasks(new_pool):
    assert list(new_pool(task_timeout=1e9).map(identity, range(200))) == list(range(200))
