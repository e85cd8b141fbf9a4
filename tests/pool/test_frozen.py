"""With a `task_timeout`, a worker that is suspended is replaced, wherever it was."""

import os

import pytest
import torch

from gpupool import TaskTimeoutError
from tests.support.faults import OnUnpickle, freeze, wait_until_gone
from tests.support.skips import not_on_windows

pytestmark = not_on_windows("under Wine, psutil does not find that a process is suspended")


@pytest.mark.also_portable
@pytest.mark.also_ray
def test_an_idle_one_costs_no_task(new_pool):
    pool = new_pool(task_timeout=0.5)
    freeze(pid := pool.submit(os.getpid).result())
    assert list(pool.map(abs, [-1, -2], timeout=60)) == [1, 2]
    wait_until_gone(pid)


def test_one_in_its_initializer_costs_no_task(new_pool, gate):
    pool = new_pool(task_timeout=0.5, initializer=gate.hold)
    (pid,) = gate.wait_for()
    freeze(pid)
    gate.open()
    assert pool.submit(os.getpid).result(timeout=60) != pid


def test_one_that_is_loading_a_task_costs_that_task(new_pool, gate):
    pool = new_pool(task_timeout=0.5)
    loading, behind = pool.submit(str, OnUnpickle(gate.hold)), pool.submit(abs, -1)
    freeze(*gate.wait_for())
    with pytest.raises(TaskTimeoutError, match="suspended"):
        loading.result(timeout=60)
    assert behind.result(timeout=60) == 1


def test_map_batches_and_batched_go_on(new_pool):
    pool = new_pool(task_timeout=0.5, retries=1)
    with pool.batched(torch.neg) as negate:
        assert negate(torch.tensor(1)) == -1
        freeze(pool.submit(os.getpid).result())
        assert negate(torch.tensor(2)) == -2
    freeze(pool.submit(os.getpid).result())
    assert list(pool.map_batches(torch.neg, torch.arange(3), cpu_workers=1)) == [0, -1, -2]
