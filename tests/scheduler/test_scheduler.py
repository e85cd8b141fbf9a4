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
