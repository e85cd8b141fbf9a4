"""On a fake GPU, whatever order its work takes, a pool gives what a plain loop gives."""

import pytest
import torch

from gpupool import TaskTimeoutError, WorkerCrashedError
from gpupool._device.nvidia import driver
from tests.device.jobs import on_side_stream, problems
from tests.support.fake_cuda import kernels
from tests.support.fake_cuda.pools import FakeGPUPool
from tests.support.skips import needs_fork_server
from tests.support.tasks import LARGE, SMALL

# The fake is preloaded, and each worker would otherwise import torch again.
pytestmark = needs_fork_server


@pytest.fixture(scope="module")
def fake():
    with FakeGPUPool() as executor:
        yield executor


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("seed", range(20))
def test_a_random_job_gives_what_a_plain_loop_gives(fake, seed, retries):
    assert problems(fake, seed, retries) == []


POOLS = {
    "a driver before 12.5": {"without": ["cuCtxRecordEvent", "cuCtxWaitEvent", "cuMemcpyBatchAsync_v2"]},
    "a driver before 13": {"without": ["cuMemcpyBatchAsync_v2"], "retries": 1},
    "no memory can be pinned": {"can_pin": False},
    "little room to overlap": {"memory": 64 * LARGE},
    "two workers with retries": {"max_workers": 2, "retries": 1},
}


@pytest.mark.parametrize("options", POOLS.values(), ids=POOLS)
def test_it_does_on_other_machines_too(options):
    with FakeGPUPool(**options) as executor:
        assert [problem for seed in range(5) for problem in problems(executor, seed)] == []


@pytest.mark.parametrize("size", [SMALL, LARGE // 2])
def test_map_batches_gives_each_item_its_own_row(fake, size):
    rows = fake.map_batches(on_side_stream, range(40), batch_size=4, preprocess=lambda i: torch.full((size,), float(i)))
    assert [row.unique().tolist() for row in rows] == [[i + 1] for i in range(40)]
    assert fake.take_races() == []


@pytest.mark.parametrize("size", [SMALL, LARGE // 2])
def test_a_batched_function_gives_each_call_its_own_row(fake, size):
    with fake.batched(on_side_stream, max_batch_size=4) as predict:
        futures = [predict.submit(torch.full((size,), float(i))) for i in range(20)]
        assert [future.result().unique().tolist() for future in futures] == [[i + 1] for i in range(20)]
    assert fake.take_races() == []


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("stream", ["current", "side"])
def test_a_kernel_that_faults_after_its_task_has_returned_fails_that_task(fake, size, stream):
    def task(x, is_guilty):
        if is_guilty:
            kernels.fault(torch.cuda.Stream() if stream == "side" else None)
        return x + 1

    inputs = [torch.full((size,), float(i)) for i in range(6)]
    got = list(fake.map(task, inputs, [i == 3 for i in range(6)], return_exceptions=True))
    assert isinstance(got[3], WorkerCrashedError) and kernels.FAULT in str(got[3])
    assert [got[i].unique().item() for i in (0, 1, 4, 5)] == [1, 2, 5, 6]
    # The result before it may still have been downloading.
    assert "leaving the GPU" in str(got[2]) if isinstance(got[2], WorkerCrashedError) else got[2].unique() == 3


def test_a_kernel_that_hangs_after_its_task_has_returned_times_that_task_out(fake, gate):
    stuck = fake.options(task_timeout=1).submit(kernels.hang, gate)
    after = fake.submit(torch.neg, torch.ones(LARGE))
    assert isinstance(stuck.exception(), TaskTimeoutError)
    assert after.result().unique() == -1


@pytest.mark.parametrize("call", ["cuCtxRecordEvent", "cuCtxSynchronize", "cuEventSynchronize", "cuCtxWaitEvent"])
def test_the_jobs_notice_when_a_kind_of_wait_is_left_out(call):
    with FakeGPUPool(initializer=lambda: setattr(driver.load(), call, lambda *arguments: 0)) as executor:
        assert any(problems(executor, seed) for seed in range(20))
        executor.shutdown()
        executor.take_races()
