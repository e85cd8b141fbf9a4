"""Ranks that sleep, for being idle or for want of room on their GPU, in chosen histories."""

import pytest

from gpupool._scheduler.model import DurationEstimate
from tests.scheduler.group_simulator import GroupSimulator, new_group
from tests.scheduler.simulator import SLOW, Simulator, submit_many, warm

IDLE = 8.0


def asleep(count):
    sim = GroupSimulator([f"cuda:{rank}" for rank in range(count)], idle_timeout=IDLE)
    sim.drain()
    sim.wait(1.25 * IDLE)
    sim.drain()
    assert not sim.workers
    return sim


def test_a_rank_may_sleep_any_number_of_times_without_having_worked():
    sim = asleep(1)
    for _ in range(30):
        (task,) = submit_many(sim, 1, SLOW)
        sim.cancel(task)
        sim.drain()
        sim.wait(1.25 * IDLE)
        sim.drain()
    assert not (sim.workers or sim.out)


@pytest.mark.parametrize("tasks", [1, 3, 20])
@pytest.mark.parametrize("options", [None, {"priority": 1}, {"is_fresh": True}], ids=str)
def test_as_many_wake_as_there_are_tasks(tasks, options):
    sim = asleep(8)
    submit_many(sim, tasks, SLOW, options)
    assert len(sim.workers) == min(tasks, 8)


def test_a_long_task_keeps_no_other_rank_awake():
    sim = warm(4, idle_timeout=IDLE)
    submit_many(sim, 1, SLOW)
    (busy,) = [worker for worker in sim.workers.values() if worker.held()]
    sim.wait(1.25 * IDLE)
    for worker in set(sim.workers.values()) - {busy}:
        sim.work(worker)
    sim.settle()
    assert list(sim.workers.values()) == [busy]


def test_a_group_wakes_its_own_ranks_once():
    sim = asleep(8)
    sim.submit(new_group(DurationEstimate(), SLOW, ranks=2))
    sim.settle()
    assert [sim.scheduler.slots[rank].is_for_group for rank in sim.workers] == [True, True]


def test_the_pause_for_a_full_gpu_doubles_up_to_a_minute():
    sim = Simulator(["cuda:0"])
    (task,) = submit_many(sim, 1, SLOW)
    for pause in 1, 2, 4, 8, 16, 32, 60, 60:
        sim.find_gpu_full(sim.workers[0])
        for seconds in pause - 0.5, 0.5:
            assert not sim.workers
            sim.wait(seconds)
            sim.settle()
    sim.drain()
    assert task.outcome == "done"


def test_more_workers_than_fit_on_a_gpu_are_not_waited_for():
    sim = Simulator(["cuda:0"] * 2)
    sim.become_ready(sim.workers[0])
    sim.find_gpu_full(sim.workers[1])
    assert sim.out == {1}


def test_an_initializer_that_fits_on_no_gpu_ends_every_rank():
    sim = Simulator(["cuda:0", "cuda:1", "cuda:2"])
    (task,) = submit_many(sim, 1, SLOW)
    for _ in range(2):
        for worker in list(sim.workers.values()):
            sim.find_gpu_full(worker, in_initializer=True)
        sim.wait(1)
        sim.settle()
    assert task.outcome == "no worker"
