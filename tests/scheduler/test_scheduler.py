"""Which task goes to which worker, in chosen histories."""

import pytest

from gpupool._scheduler.model import CAPACITY, DurationEstimate
from tests.scheduler.simulator import QUICK, SLOW, Task, submit_many, warm


@pytest.mark.parametrize(("seconds", "nbytes", "ahead"), [(QUICK, 0, CAPACITY), (SLOW, 0, 4), (QUICK, 1 << 30, 4)])
def test_only_small_quick_tasks_are_sent_far_ahead_and_all_are_assigned_in_turn(seconds, nbytes, ahead):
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


def test_tasks_for_one_rank_keep_their_order_when_taken_back():
    """Or two ranks could each wait in a different group."""
    sim = warm(2)
    tasks = submit_many(sim, 3, SLOW, rank=0)
    tasks += [sim.submit(Task(DurationEstimate(), SLOW, rank=0), at_once=True) for _ in range(2)]
    sim.cancel(tasks.pop(0))
    sim.settle()
    assert sim.workers[0].unclaimed == tasks[:4]


def test_tasks_with_options_of_equal_priority_are_assigned_as_plain_ones_are():
    sim = warm(2)
    tasks = submit_many(sim, 20, SLOW, options={})
    assert [worker.unclaimed for worker in sim.workers.values()] == [tasks[:8:2], tasks[1:8:2]]


def test_later_tasks_cannot_starve_a_fresh_one_and_cost_one_worker_only():
    sim = warm(2)
    before = submit_many(sim, 8, SLOW)
    (fresh,) = submit_many(sim, 1, SLOW, options={"is_fresh": True})
    after = submit_many(sim, 100, SLOW)
    workers = dict(sim.workers)
    while not fresh.outcome:
        for worker in list(sim.workers.values()):
            sim.work(worker)
            sim.settle()
            assert not after[0].ticket or any(one.is_retired for one in workers.values())
    assert all(task.outcome for task in before) and not after[-1].ticket
    sim.drain()
    assert sum(sim.workers[rank] is workers[rank] for rank in workers) == 1
    assert not sim.is_ordering


def test_a_full_gpu_does_not_eat_a_queue_of_fresh_tasks():
    sim = warm(2)
    tasks = submit_many(sim, 10, SLOW, options={"is_fresh": True})
    for _ in range(50):
        worker = sim.workers[0]
        if worker.unreported:
            sim.report(worker, out_of_memory=True)
        elif step := sim.next_step(worker):
            step(worker)
        sim.settle()
    assert [task.outcome for task in tasks].count("failed") == 2
