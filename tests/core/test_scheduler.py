"""The simulator checks its invariants each time that it settles. These tests give it histories."""

import operator
import random

import pytest

from gpupool._scheduler.model import CAPACITY, DurationEstimate
from gpupool._scheduler.scheduler import IDLE_DEATHS_UNTIL_DORMANT, MOST_FAILED_STARTS, MOST_IDLE_DEATHS
from tests.core.simulator import QUICK, SLOW, Simulator, Task

HISTORIES, STEPS = 2000, 60


def submit_some(rng, sim, paces):
    seconds, estimate = rng.choice(paces)
    for _ in range(rng.choice([1, 1, 2, 6])):
        rank = rng.randrange(len(sim.devices)) if rng.random() < 0.15 else None
        nbytes, retries = rng.choice([0, 0, 1 << 20, 1 << 30]), rng.choice([0, 1, 2])
        task = Task(estimate, seconds, nbytes, retries, rank, resides=rng.random() < 0.1)
        sim.submit(task, at_once=rng.random() < 0.2)


def disturb(rng, sim, worker):
    choice = rng.random()
    if choice < 0.25 and sim.unfinished:
        sim.cancel(rng.choice(sorted(sim.unfinished, key=operator.attrgetter("number"))))
    elif choice < 0.35:
        sim.interrupt(worker)
    elif choice < 0.5:
        sim.disconnect(worker)
    else:
        sim.die(worker, final=rng.random() < 0.1)


def live_through(rng):
    kinds = rng.randint(1, 3)
    devices = [f"cuda:{rank % kinds}" for rank in range(rng.choice([1, 2, 2, 3, 4, 7]))]
    sim = Simulator(devices, lifetime=rng.choice([None, None, 1, 2, 5]))
    paces = [(seconds, DurationEstimate()) for seconds in (QUICK, 1e-3, SLOW)]
    demand, trouble = rng.choice([0.05, 0.2]), rng.choice([0.02, 0.1, 0.4])
    for _ in range(STEPS):
        worker = rng.choice(list(sim.workers.values())) if sim.workers else None
        if worker is None or rng.random() < demand:
            submit_some(rng, sim, paces)
        elif rng.random() < trouble:
            disturb(rng, sim, worker)
        elif worker.unreported and rng.random() < 0.6:
            sim.report(worker, failed=rng.random() < 0.3)
        elif worker.streams and rng.random() < 0.3:
            sim.close_stream(worker)
        else:
            for _ in range(rng.randint(1, 4)):
                if sim.workers.get(worker.rank) is worker and (step := sim.next_step(worker)):
                    step(worker)
        # The supervisor may read several events before it plans.
        if rng.random() < 0.7:
            sim.settle()
    sim.drain()
    assert not sim.unfinished, "a task never ended"


def test_the_invariants_hold_in_every_history():
    for seed in range(HISTORIES):
        try:
            live_through(random.Random(seed))
        except Exception as error:
            raise AssertionError(f"in the history with seed {seed}") from error


def warm(count):
    sim = Simulator([f"cuda:{rank}" for rank in range(count)])
    sim.drain()
    return sim


def submit_many(sim, count, seconds, **options):
    estimate = DurationEstimate()
    estimate.record(seconds)
    tasks = [sim.submit(Task(estimate, seconds, **options)) for _ in range(count)]
    sim.settle()
    return tasks


@pytest.mark.parametrize(("seconds", "nbytes", "ahead"), [(QUICK, 0, CAPACITY), (SLOW, 0, 4), (QUICK, 1 << 30, 4)])
def test_only_small_quick_tasks_are_sent_far_ahead_and_all_are_dealt_in_turn(seconds, nbytes, ahead):
    sim = warm(2)
    tasks = submit_many(sim, 3 * CAPACITY, seconds, nbytes=nbytes)
    assert [worker.unclaimed for worker in sim.workers.values()] == [tasks[: 2 * ahead : 2], tasks[1 : 2 * ahead : 2]]


def outrun(sim, rounds):
    """Only rank 1 works, and the work does not run out."""
    for _ in range(rounds):
        sim.work(sim.workers[1])
        sim.settle()
    assert sim.queue


@pytest.mark.parametrize(("seconds", "rounds"), [(QUICK, 8), (SLOW, 3)])
def test_tasks_behind_a_stuck_one_move_while_other_work_keeps_coming(seconds, rounds):
    sim = warm(2)
    submit_many(sim, 12 * CAPACITY, seconds)
    sim.claim(sim.workers[0])
    behind = list(sim.workers[0].unclaimed)
    outrun(sim, rounds)
    assert {task.outcome for task in behind} == {"done"}


def test_a_worker_that_fell_behind_without_claiming_anything_is_not_written_off():
    sim = warm(2)
    submit_many(sim, 12 * CAPACITY, QUICK)
    outrun(sim, 8)
    assert sim.workers[0].held()


def test_pinned_tasks_keep_their_order_through_a_recall():
    """Or two ranks could each wait in a different group."""
    sim = warm(2)
    tasks = submit_many(sim, 3, SLOW, rank=0)
    tasks += [sim.submit(Task(DurationEstimate(), SLOW, rank=0), at_once=True) for _ in range(2)]
    sim.cancel(tasks.pop(0))
    sim.settle()
    assert sim.workers[0].unclaimed == tasks[:4]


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
