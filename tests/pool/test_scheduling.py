"""No task waits while a worker is idle, and no result waits for a later task."""

import time

import pytest
import torch

from tests.support.forms import SLOWNESS
from tests.support.tasks import LARGE, SMALL, hold_the_gil, identity

pytestmark = pytest.mark.contract

# Shorter than a gate's patience, so that a task stuck behind a gate fails the test.
SOON = 30 * SLOWNESS


@pytest.mark.parametrize("stuck_in_c", [False, True])
def test_tasks_sent_ahead_to_a_busy_worker_move_to_an_idle_one(pool, gates, stuck_in_c):
    long, short = gates(), gates()
    held = pool.submit(lambda: (long.arrive(), hold_the_gil(long)) if stuck_in_c else long.hold())
    pool.submit(short.hold)
    long.wait_for()
    short.wait_for()
    futures = [pool.submit(identity, torch.full((LARGE if i % 4 else SMALL,), i)) for i in range(24)]
    short.open()
    assert [future.result(SOON).unique().item() for future in futures] == list(range(24))
    assert not held.done()


def test_one_long_item_holds_up_no_other_item_of_a_map(pool, gates):
    long, others = gates(), gates()
    results = pool.map(lambda i: long.hold() if i == 100 else others.arrive(), range(200))
    others.wait_for(199)
    long.open()
    assert len(list(results)) == len(others.arrivals()) + 1 == 200


def test_tasks_that_wait_for_each_other_all_run(new_pool, gates):
    executor, cold, warm = new_pool(4), gates(), gates()
    futures = [executor.submit(cold.meet, 4) for _ in range(4)]
    assert len({future.result(SOON) for future in futures}) == 4
    # Straight after quick tasks, when sending many ahead looks best.
    pids = executor.map(lambda i: warm.meet(4) if i >= 500 else None, range(504), timeout=SOON)
    assert len(set(pids) - {None}) == 4


def test_one_worker_runs_tasks_one_at_a_time_in_the_order_given(solo):
    def task(_):
        return time.monotonic_ns(), time.sleep(0.001) or time.monotonic_ns()

    before = [solo.submit(task, torch.ones(size)) for size in [LARGE, SMALL] * 10]
    mapped = solo.map(task, list(range(100)))
    spans = [*(future.result() for future in before), *mapped]
    times = [moment for span in spans for moment in span]
    assert times == sorted(times)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_result_arrives_while_the_next_task_holds_the_gil(solo, gates, size):
    start, end = gates(), gates()
    solo.submit(start.hold)
    first, second = solo.submit(torch.neg, torch.ones(size)), solo.submit(hold_the_gil, end)
    start.open()
    assert first.result(SOON).sum() == -size
    assert not second.done()
