"""Failures that take a real device: a dead context, a stuck kernel, no memory, a bad GPU."""

import contextlib
import os
import types

import pytest
import torch

from gpupool import TaskTimeoutError, WorkerCrashedError, current_worker, split_on_oom
from tests.support.faults import die, fail_at_first, warned
from tests.support.gates import eventually
from tests.support.tasks import LARGE, SMALL, kept, on_every_worker

pytestmark = pytest.mark.gpu

MIB = 2**20

FAULTS = {
    "assert": lambda: torch.zeros(1, device="cuda")[torch.full((1,), 5, device="cuda")],
    "illegal": lambda: beyond(torch.zeros(1, device="cuda")).fill_(1),
}


def beyond(tensor):
    """A view of `tensor` whose second element lies far outside any allocation."""
    interface = {**tensor.__cuda_array_interface__, "shape": (2,), "strides": (2**44,)}
    holder = types.SimpleNamespace(__cuda_array_interface__=interface, owner=tensor)
    return torch.as_tensor(holder, device="cuda")


@pytest.mark.parametrize(
    ("fault", "reaction"),
    [("assert", "raises"), ("assert", "catches"), ("assert", "returns first"), ("illegal", "returns first")],
)
def test_a_poisoned_context_fails_the_task_that_caused_it(solo, gate, fault, reaction):
    launch = FAULTS[fault]

    def guilty_task():
        torch.cuda._sleep(40_000_000)
        launch()
        if reaction != "returns first":
            with contextlib.suppress(RuntimeError if reaction == "catches" else ()):
                torch.cuda.synchronize()
        return "all is well"

    before = solo.submit(lambda x: gate.hold(x + 1), torch.ones(SMALL))
    guilty = solo.submit(guilty_task)
    after = [solo.submit(torch.neg, torch.ones(size)) for size in (LARGE, SMALL)]
    gate.open()
    error = guilty.exception()
    assert isinstance(error, WorkerCrashedError)
    assert all(word in str(error) for word in ("guilty_task", "cuda", fault))
    assert [future.result().sum() for future in [before, *after]] == [2 * SMALL, -LARGE, -SMALL]


def test_a_cuda_fault_is_retried(new_pool, gate):
    assert new_pool(devices=[0], retries=1).submit(fail_at_first, gate, 1, FAULTS["assert"]).result() == 2


@pytest.mark.parametrize(("fault", "size"), [("assert", SMALL), ("illegal", SMALL), ("assert", LARGE)])
def test_a_fault_under_a_task_that_was_launched_ahead_is_its_owners(new_pool, gates, fault, size):
    launch = FAULTS[fault]

    def task(x, started, is_guilty):
        started.arrive()
        result = x + 1
        torch.cuda._sleep(100_000_000)
        if is_guilty:
            launch()
        return result

    def load_kernels():
        """The first launch of each may wait for the GPU."""
        zeros = torch.zeros(6, device="cuda")
        zeros[torch.full((1,), 5, device="cuda")] + 1, zeros[::2].fill_(1), torch.cuda._sleep(1)

    executor = new_pool(devices=[0], retries=1, initializer=load_kernels)
    starts = [gates() for _ in range(8)]
    inputs = [torch.full((size,), float(i)) for i in range(8)]
    got = list(executor.map(task, inputs, starts, [i == 4 for i in range(8)], return_exceptions=True))
    assert isinstance(got[4], WorkerCrashedError) and fault in str(got.pop(4))
    assert [one.unique().item() for one in got] == [1, 2, 3, 4, 6, 7, 8]
    counts = [len(gate.arrivals()) for gate in starts]
    assert counts[:3] == [1, 1, 1] and counts[4] == 2
    assert fault == "illegal" or counts[5] == 2  # a view of foreign memory waits for the GPU


def test_a_retry_goes_to_another_device(new_pool, gates, tmp_path):
    def task(log):
        with open(log, "a") as file:
            print(current_worker().device.type, file=file)
        fail_at_first(attempts, 1, die)

    # Each device has a second worker, idle and ready to take the retry by mistake.
    executor, attempts = new_pool(4, devices=[0, "cpu"], retries=1), gates()
    on_every_worker(executor, 4, gates(), int)
    executor.submit(task, tmp_path / "devices").result()
    assert sorted((tmp_path / "devices").read_text().split()) == ["cpu", "cuda"]


def test_a_task_stuck_in_a_kernel_times_out(new_pool):
    def stuck_task():
        torch.cuda._sleep(30_000_000_000)
        torch.cuda.synchronize()

    executor = new_pool(devices=[0], task_timeout=1.5)
    stuck, after = executor.submit(stuck_task), executor.submit(torch.neg, torch.ones(1))
    error = stuck.exception()
    assert isinstance(error, TaskTimeoutError)
    assert "stuck_task" in error.stack
    assert after.result().item() == -1


def test_a_device_where_workers_cannot_start_is_left_out(new_pool):
    fault = FAULTS["assert"]

    def initializer():
        if current_worker().device.type == "cuda":
            fault().cpu()

    with pytest.warns(RuntimeWarning, match="cuda") as caught:
        executor = new_pool(2, devices=[0, "cpu"], initializer=initializer)
        eventually(lambda: executor.submit(int).result() or warned(caught), "the warning")
    assert set(executor.map(lambda x: x.device.type, torch.ones(20, 1))) == {"cpu"}


@pytest.fixture
def cramped(solo):
    """`solo`, with room for 100 MiB more on its device."""

    def allow(size):
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, (torch.cuda.memory_reserved() + size) / total))

    solo.submit(allow, 100 * MIB).result()
    yield solo
    solo.submit(allow, 2**50).result()


def test_out_of_memory_frees_the_tasks_memory_and_keeps_the_model(cramped):
    def greedy():
        hoard = []
        while True:
            hoard.append(torch.empty(20 * MIB, dtype=torch.uint8, device="cuda"))

    def look():
        return os.getpid(), kept()["model"].sum().item(), torch.cuda.memory_allocated() // (10 * MIB)

    cramped.submit(lambda: kept().update(model=torch.ones(5, device="cuda"))).result()
    before = cramped.submit(look).result()
    assert type(cramped.submit(greedy).exception()) is torch.OutOfMemoryError
    assert cramped.submit(look).result() == before


def test_an_upload_ahead_that_does_not_fit_waits_for_its_turn(cramped):
    def task(x):
        torch.cuda._sleep(40_000_000)
        return x[-1].item()

    inputs = [torch.full((64 * MIB,), i, dtype=torch.uint8) for i in range(4)]
    assert list(cramped.map(task, inputs)) == [0, 1, 2, 3]


def test_an_argument_that_can_never_fit_fails_its_own_task(cramped):
    futures = [cramped.submit(len, torch.zeros(size, dtype=torch.uint8)) for size in (1, 160 * MIB, 2)]
    assert type(futures[1].exception()) is torch.OutOfMemoryError
    assert [future.result() for future in futures[::2]] == [1, 2]


def test_split_on_oom_fits_a_batch_to_the_device(cramped):
    @split_on_oom
    def task(rows):
        scratch = torch.ones(len(rows), 20 * MIB, dtype=torch.uint8, device="cuda")
        return rows + scratch[:, 0]

    assert cramped.submit(task, torch.arange(16)).result().tolist() == list(range(1, 17))


@pytest.mark.parametrize("cap", [0, 40 * MIB])
def test_memory_that_cannot_be_locked_is_slower_but_right(new_pool, monkeypatch, cap):
    monkeypatch.setenv("GPUPOOL_MAX_LOCKED", str(cap))
    inputs = [torch.full((size,), float(i)) for i, size in enumerate([SMALL, LARGE, 6 * MIB] * 3)]
    results = list(new_pool(devices=[0]).map(torch.neg, inputs))
    assert all(torch.equal(got, -x) for got, x in zip(results, inputs, strict=True))
