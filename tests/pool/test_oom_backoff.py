"""A GPU that is full of somebody else's work does not swallow the queue."""

import itertools
import time

import pytest
import torch

from gpupool import current_worker
from tests.support.gates import eventually
from tests.support.tasks import throw

TASKS = 300


def test_a_full_device_backs_off_and_comes_back_when_it_has_room(new_pool, gates, notices, tmp_path):
    def task():
        if current_worker().rank == 1:
            return healthy.hold()
        with log.open("a") as file:
            print(time.monotonic(), file=file)
        if not (room.folder / "open").exists():
            raise torch.OutOfMemoryError("CUDA out of memory")

    executor, healthy, room, log = new_pool(2), gates(), gates(), tmp_path / "attempts"
    executor.run_all(int)
    futures = [executor.submit(task) for _ in range(TASKS)]
    eventually(lambda: notices("memory"), "the warning", patience=20)
    eventually(lambda: executor.stats()[0].state == "resting", "stats to show it")
    room.open()
    eventually(lambda: sum(future.done() for future in futures) >= TASKS - 1, "that worker to do the rest")
    healthy.open()
    assert 2 <= sum(future.exception() is not None for future in futures) <= 10
    attempts = map(float, log.read_text().split())
    assert max(later - earlier for earlier, later in itertools.pairwise(attempts)) > 0.9


def test_with_retries_no_task_is_lost(new_pool, gate, notices):
    def task(i):
        return gate.hold(i) if current_worker().rank else throw(torch.OutOfMemoryError("CUDA out of memory"))

    executor = new_pool(2, retries=1)
    executor.run_all(int)
    results = executor.map(task, range(TASKS))
    eventually(lambda: notices("memory"), "the warning", patience=20)
    gate.open()
    assert list(results) == list(range(TASKS))


@pytest.mark.parametrize(
    ("workers", "error"), [(1, torch.OutOfMemoryError), (2, ValueError)], ids=["no other worker", "another error"]
)
def test_no_back_off_where_it_would_not_help(new_pool, notices, workers, error):
    with new_pool(workers) as executor:
        executor.run_all(int)
        results = list(executor.map(throw, [error("failed")] * 20, return_exceptions=True))
    assert all(isinstance(result, error) for result in results)
    assert notices() == []


def test_tasks_too_large_for_every_worker_all_end(new_pool, notices):
    errors = [torch.OutOfMemoryError("CUDA out of memory")] * 100
    results = new_pool(2).map(throw, errors, return_exceptions=True, timeout=30)
    assert sum(isinstance(result, torch.OutOfMemoryError) for result in results) == 100
