"""A worker's life, in chosen histories."""

import pytest

from gpupool._scheduler import events as ev
from gpupool._scheduler.lifecycle import HISTORY_LENGTH
from tests.scheduler.simulator import (
    FOR_EVER,
    QUICK,
    SLOW,
    START_PATIENCE,
    UNTIL_SIGNALLED,
    Simulator,
    submit_many,
    warm,
)

# As the manual has them.
MOST_FAILED_STARTS, IDLE_DEATHS_UNTIL_DORMANT, MOST_IDLE_DEATHS = 3, 3, 20


def kill_every_worker(sim, once_ready):
    """Returns how many it took."""
    for deaths in range(100):
        if not sim.workers:
            return deaths
        if once_ready:
            sim.become_ready(sim.workers[0])
            sim.settle()
        sim.die(sim.workers[0])
        sim.settle()
    raise AssertionError("a restart loop")


@pytest.mark.parametrize(("once_ready", "deaths"), [(False, MOST_FAILED_STARTS), (True, MOST_IDLE_DEATHS)])
def test_a_rank_whose_workers_never_begin_a_task_is_given_up(once_ready, deaths):
    sim = Simulator(["cpu"])
    (task,) = submit_many(sim, 1, SLOW)
    assert kill_every_worker(sim, once_ready) == deaths
    assert task.outcome == "no worker"


def test_workers_that_keep_dying_idle_are_replaced_only_when_there_is_work():
    sim = Simulator(["cpu"])
    assert kill_every_worker(sim, once_ready=True) == IDLE_DEATHS_UNTIL_DORMANT
    (task,) = submit_many(sim, 1, SLOW)
    sim.drain()
    assert task.outcome == "done"


def test_neither_crashing_tasks_nor_scattered_failed_starts_cost_the_rank():
    sim = Simulator(["cpu"])
    tasks = submit_many(sim, 2 * MOST_IDLE_DEATHS, SLOW)
    for _ in tasks:
        for step in (sim.die, sim.become_ready, sim.claim, sim.start, sim.die):
            step(sim.workers[0])
            sim.settle()
    assert {task.outcome for task in tasks} == {"failed"}


@pytest.mark.parametrize("work", ["a finished task", "a batch"])
def test_a_worker_that_has_worked_does_not_count_as_dying_idle(work):
    sim = Simulator(["cpu"])
    for _ in range(2 * MOST_IDLE_DEATHS):
        if work == "a finished task":
            submit_many(sim, 1, QUICK)
        sim.drain()
        if work == "a batch":
            sim.start_batch(sim.workers[0])
        sim.die(sim.workers[0])
        assert sim.workers


@pytest.mark.parametrize(("hangs", "is_kept", "ends_at"), [(UNTIL_SIGNALLED, True, 3.0), (FOR_EVER, False, 3.5)])
def test_a_time_out_costs_its_task_and_the_worker_only_if_it_is_ignored(hangs, is_kept, ends_at):
    sim = warm(1, timeout=3.0)
    worker = sim.workers[0]
    tasks = submit_many(sim, 1, SLOW, hangs=hangs) + submit_many(sim, 2, SLOW)
    sim.drain()
    assert [task.outcome for task in tasks] == ["timed out", "done", "done"]
    assert sim.now == ends_at
    sim.wait(60)
    assert (sim.workers[0] is worker and not worker.killed) == is_kept


@pytest.mark.parametrize("steps", range(4), ids=["starting", "idle", "with a task waiting", "with a task claimed"])
def test_a_suspended_worker_is_replaced_and_costs_no_task_that_it_had_not_started(steps):
    sim = Simulator(["cpu"], timeout=3.0)
    worker = sim.workers[0]
    for step in [sim.become_ready, lambda _: submit_many(sim, 1, SLOW), sim.claim][:steps]:
        step(worker)
    sim.suspend(worker)
    sim.wait(4.5)
    assert worker.killed
    tasks = [*sim.unfinished, *submit_many(sim, 1, SLOW)]
    sim.drain()
    assert {task.outcome for task in tasks} == {"done"}


def test_a_worker_that_is_slow_or_throttled_is_kept_and_one_that_never_starts_its_task_is_not():
    sim = Simulator(["cpu"], timeout=3.0)
    worker = sim.workers[0]
    sim.wait(10 * START_PATIENCE)
    sim.become_ready(worker)
    sim.wait(10 * START_PATIENCE)
    for _ in range(10):
        submit_many(sim, 1, QUICK)
        sim.suspend(worker)
        sim.wait(2.0)
        sim.resume(worker)
        sim.wait(START_PATIENCE - 10)
        sim.drain()
    assert sim.workers[0] is worker
    (task,) = submit_many(sim, 1, SLOW)
    sim.wedge(worker)
    sim.drain()
    assert worker.killed and task.outcome == "done"


def test_ordinary_work_leaves_nothing_in_the_history_and_trouble_a_bounded_amount():
    sim = warm(1, timeout=3.0)
    history = sim.lifecycles[0].history
    for _ in range(HISTORY_LENGTH):
        submit_many(sim, 2, QUICK)
        sim.drain()
        sim.wait(4.0)
    assert [type(record.event) for record in history] == [ev.Launched, ev.Ready]
    submit_many(sim, HISTORY_LENGTH, SLOW, hangs=FOR_EVER)
    sim.drain()
    assert len(history) == HISTORY_LENGTH
    last = [ev.TimeCheck, ev.Overran, ev.GraceOver, ev.Died, ev.Launched, ev.Ready]
    assert [type(record.event) for record in history][-6:] == last
