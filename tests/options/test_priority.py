"""`priority`, and a task's own `retries` and `task_timeout`."""

import functools
import os
import signal
import time

import pytest

from gpupool import TaskTimeoutError, WorkerCrashedError
from tests.support.gates import eventually
from tests.support.skips import not_on_windows


def now(_=None):
    return time.perf_counter()


def sent_ahead(futures):
    return sum(future.task.sent_to is not None for future in futures)


def crash(gate):
    gate.arrive()
    os._exit(3)


@pytest.mark.contract
def test_higher_starts_first_also_past_tasks_sent_ahead_and_lazy_maps(solo, gate):
    running = solo.submit(gate.hold, "not stopped")
    gate.wait_for()
    last = solo.options(priority=-1).submit(now)
    ahead = [solo.submit(now) for _ in range(3)]
    eventually(lambda: sent_ahead(ahead) == 3 and not sent_ahead([last]))
    lazy = solo.map(now, range(300))
    second = solo.options(priority=1).map(now, [[number] for number in range(5)])
    equal = solo.options(name="equal").submit(now)
    first = solo.options(priority=2).submit(now)
    eventually(lambda: sent_ahead([first]) and not sent_ahead(ahead))
    gate.open()
    assert running.result() == "not stopped"
    starts = [first.result(), *second, *(one.result() for one in ahead), *lazy, equal.result(), last.result()]
    assert starts == sorted(starts)


def test_the_first_worker_to_come_free_takes_the_higher_task(pool, gates):
    for opened in (0, 1):  # whichever it was sent to
        held = [gates(), gates()]
        running = [pool.submit(one.hold) for one in held]
        assert all(one.wait_for() for one in held)
        low = [pool.submit(now) for _ in range(8)]
        eventually(functools.partial(sent_ahead, low))
        high = pool.options(priority=1).submit(now)
        eventually(lambda low=low, high=high: sent_ahead([high]) and not sent_ahead(low))
        held[opened].open()
        assert high.result(timeout=30) < min(one.result(timeout=30) for one in low)
        held[1 - opened].open()
        assert [one.result() for one in running] == [None, None]


def test_retries_are_the_tasks_own_or_else_the_pools(new_pool, gates):
    pool = new_pool(retries=1)
    for view, runs in [(pool.options(retries=0), 1), (pool.options(name="a"), 2), (pool.options(retries=2), 3)]:
        gate = gates()
        (error,) = view.map(crash, [gate], return_exceptions=True)
        assert isinstance(error, WorkerCrashedError) and len(gate.arrivals()) == runs


@pytest.mark.contract
def test_a_tasks_own_time_limit_holds_behind_a_task_that_has_none(solo, gates):
    first, second = gates(), gates()
    unlimited = solo.submit(first.hold, "done")
    limited = solo.options(task_timeout=0.05).submit(second.hold)
    after = solo.submit(time.sleep, 0.2)
    first.wait_for()
    first.open()
    with pytest.raises(TaskTimeoutError, match=r"task_timeout=0\.05 s") as caught:
        limited.result()
    assert (caught.value.timeout, unlimited.result(), after.result()) == (0.05, "done", None)


def test_a_task_may_have_more_time_than_the_pool_gives(new_pool, gate):
    pool = new_pool(task_timeout=0.1)
    longer = [pool.options(task_timeout=limit).submit(time.sleep, 0.3) for limit in (None, 60)]
    inherited = pool.options(name="inherits").submit(gate.hold)
    assert [one.result() for one in longer] == [None, None]
    assert inherited.exception().timeout == 0.1


@not_on_windows("it has no SIGSTOP")
def test_a_tasks_time_limit_also_finds_a_worker_that_is_frozen_before_it(new_pool):
    pool = new_pool()
    frozen = pool.submit(os.getpid).result()
    os.kill(frozen, signal.SIGSTOP)
    assert pool.options(task_timeout=0.1).submit(os.getpid).result(timeout=30) != frozen
