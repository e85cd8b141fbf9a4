"""On a fake GPU: which tasks start while another's kernels still run, and who pays when something goes wrong."""

import gc
import os
import time

import pytest
import torch

from gpupool import TaskInterruptedError, WorkerCrashedError, share
from gpupool._device.nvidia import driver
from gpupool._features.map_batches import RUN
from gpupool._worker.completion import launch_ahead
from gpupool._worker.runner import Runner
from tests.support.fake_cuda import kernels
from tests.support.fake_cuda.pools import FakeGPUPool
from tests.support.faults import die
from tests.support.gates import PATIENCE, unread_until_asked, wait_until_sent
from tests.support.scripts import run_script
from tests.support.skips import needs_fork_server
from tests.support.tasks import LARGE, SMALL, kept, refill_through_dlpack

pytestmark = needs_fork_server
needs_use_counts = pytest.mark.skipif(
    not hasattr(torch._C, "_storage_Use_Count"), reason="unlike any for CUDA, this build cannot count a storage's users"
)


def count_every_task_as_slow():
    launch_ahead._SECONDS_WORTH_SAVING = 0.0


@pytest.fixture(scope="module")
def fake():
    with FakeGPUPool(initializer=count_every_task_as_slow) as executor:
        yield executor


def add_one(x, started, kernel=None, faults=False, action=None):
    """It arrives at `started`. Its kernels wait at `kernel`."""
    started.arrive()
    if action is not None:
        action()
    result = x + 1
    if kernel is not None:
        kernels.hang(kernel)
    if faults:
        kernels.fault()
    return result


class Pair:
    """Two tasks that a worker holds together. The first one's kernels go on until `kernel` is opened."""

    def __init__(self, executor, gates, size=SMALL, retries=(1, 1), first=None, second=None, held=False, **options):
        """If they are `held`, they wait for `start`."""
        self.ahead, self.kernel = gates(), gates()
        self.starts = gates(), gates()
        views = [executor.options(retries=count, **options) for count in retries]
        executor.submit(self.ahead.hold)
        self.first = views[0].submit(add_one, torch.zeros(size), self.starts[0], self.kernel, **first or {})
        self.second = views[1].submit(add_one, torch.ones(size), self.starts[1], **second or {})
        wait_until_sent(executor, self.second)
        if not held:
            self.start()

    def start(self):
        self.ahead.open()
        self.kernel.wait_for()

    def count_starts(self):
        return [len(gate.arrivals()) for gate in self.starts]


def value_of(future):
    return future.result().unique().item()


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_with_retries_a_task_starts_while_the_kernels_before_it_run(fake, gates, size):
    pair = Pair(fake, gates, size)
    pair.starts[1].wait_for()
    assert pair.first.running() and not pair.first.cancel()
    pair.kernel.open()
    assert [value_of(pair.first), value_of(pair.second)] == [1, 2]
    assert size == LARGE or pair.first.result().untyped_storage().resizable()  # as any small result is
    assert pair.count_starts() == [1, 1] and fake.take_races() == []


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize(
    "options", [{"retries": (0, 0)}, {"retries": (1, 0)}, {"retries": (0, 1)}, {"task_timeout": 60}]
)
def test_otherwise_it_waits_for_them(fake, gates, size, options):
    pair = Pair(fake, gates, size, **options)
    assert pair.second.cancel()
    assert not pair.first.done()
    pair.kernel.open()
    assert value_of(pair.first) == 1 and pair.count_starts() == [1, 0]


def test_a_task_that_takes_the_place_of_a_cancelled_one_can_be_cancelled_while_it_waits(fake, gates):
    inside, never = gates(), gates()
    pair = Pair(fake, gates, first={"action": inside.hold}, held=True)
    third = fake.submit(never.arrive)
    wait_until_sent(fake, third)
    pair.ahead.open()
    inside.wait_for()
    assert pair.second.cancel()
    wait_until_sent(fake, third)
    inside.open()
    pair.kernel.wait_for()
    time.sleep(0.1)  # for a claim that must not come
    assert third.cancel()
    pair.kernel.open()
    assert value_of(pair.first) == 1 and fake.submit(int).result() == 0 and never.arrivals() == []


@pytest.mark.parametrize("retries", [0, 1])
def test_a_result_does_not_wait_for_the_next_function_to_return(fake, gates, retries):
    end = gates()
    pair = Pair(fake, gates, LARGE // 4, (retries, retries), second={"action": end.hold})
    pair.kernel.open()
    assert value_of(pair.first) == 1 and not pair.second.done()
    end.open()
    assert value_of(pair.second) == 2


def dies_at(gate, arrival):
    def action():
        gate.arrive()
        if len(gate.arrivals()) == arrival:
            die()

    return action


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_fault_is_charged_to_its_owner_and_not_to_the_task_behind(fake, gates, size):
    pair = Pair(fake, gates, size, first={"faults": True}, second={"action": dies_at(gates(), 2)})
    pair.starts[1].wait_for()
    pair.kernel.open()
    error = pair.first.exception()
    assert isinstance(error, WorkerCrashedError) and kernels.FAULT in str(error)
    assert value_of(pair.second) == 2  # so it still had the retry that its own crash took
    assert pair.count_starts() == [2, 3]


def test_a_fault_of_the_task_behind_spares_the_one_before(fake, gates):
    pair = Pair(fake, gates, second={"faults": True})
    pair.starts[1].wait_for()
    pair.kernel.open()
    assert isinstance(pair.second.exception(), WorkerCrashedError)
    assert value_of(pair.first) == 1 and pair.count_starts() == [1, 2]


def test_a_crash_that_has_no_sure_owner_costs_neither_a_retry_and_is_tried_again_apart(fake, gates):
    pair = Pair(fake, gates, first={"action": dies_at(gates(), 2)}, second={"action": die})
    pair.starts[0].wait_for(2)
    pair.kernel.open()
    assert isinstance(pair.second.exception(), WorkerCrashedError)
    assert value_of(pair.first) == 1 and pair.count_starts() == [3, 3]


def test_interrupting_a_task_that_is_stuck_in_a_kernel_reruns_the_one_behind(fake, gates):
    pair = Pair(fake, gates)
    pair.starts[1].wait_for()
    assert pair.first.interrupt(grace=0.1)
    assert isinstance(pair.first.exception(), TaskInterruptedError)
    assert value_of(pair.second) == 2 and pair.count_starts() == [1, 2]


def test_interrupting_the_task_behind_does_not_fail_the_one_before(fake, gates):
    pair = Pair(fake, gates)
    pair.starts[1].wait_for()
    assert pair.second.interrupt(grace=0.1)
    assert isinstance(pair.second.exception(), TaskInterruptedError)
    pair.kernel.open()
    assert value_of(pair.first) == 1 and pair.count_starts() == [2, 1]


def test_interrupting_the_pool_ends_both(fake, gates):
    pair = Pair(fake, gates)
    pair.starts[1].wait_for()
    fake.interrupt()
    assert [type(future.exception()) for future in (pair.first, pair.second)] == [TaskInterruptedError] * 2
    assert fake.submit(int).result() == 0 and pair.count_starts() == [1, 1]


@pytest.mark.parametrize("whole_pool", [False, True])
def test_an_interrupt_reaches_kernels_whose_early_report_is_unread(fake, gates, whole_pool):
    pair = Pair(fake, gates, held=True)
    with unread_until_asked(fake):
        pair.start()
        pair.starts[1].wait_for()
        if whole_pool:
            fake.interrupt()
        else:
            assert pair.first.interrupt(grace=0.1)
    assert isinstance(pair.first.exception(PATIENCE), TaskInterruptedError)
    assert isinstance(pair.second.exception(), TaskInterruptedError) if whole_pool else value_of(pair.second) == 2
    assert fake.submit(int).result() == 0 and pair.count_starts() == [1, 1 if whole_pool else 2]


@pytest.mark.parametrize(("size", "retries"), [(LARGE, 0), (SMALL, 1)])
def test_an_interrupt_spares_an_unread_result_whose_kernels_have_ended(fake, gates, size, retries):
    end = gates()
    after_those_kernels = {"action": lambda: torch.cuda.synchronize() or end.hold()}
    pair = Pair(fake, gates, size, (retries, retries), second=after_those_kernels, held=True)
    with unread_until_asked(fake):
        pair.start()
        pair.kernel.open()
        end.wait_for()
        fake.interrupt()
    assert value_of(pair.first) == 1 and isinstance(pair.second.exception(), TaskInterruptedError)


@pytest.mark.parametrize("order", [("first", "second"), ("second", "first")])
def test_of_two_interrupted_tasks_each_ends_when_it_stops_and_takes_its_deadline_with_it(fake, gates, order):
    inside, saving = gates(), gates()

    def save_at_the_end():
        try:
            inside.hold()
        finally:
            saving.hold()

    pair = Pair(fake, gates, second={"action": save_at_the_end})
    (pid,) = inside.wait_for()
    graces = {"first": PATIENCE, "second": 10 * PATIENCE}
    assert all(getattr(pair, which).interrupt(graces[which]) for which in order)
    saving.wait_for()
    assert not pair.first.done()
    pair.kernel.open()
    assert isinstance(pair.first.exception(), TaskInterruptedError) and not pair.second.done()
    fake.stats()  # the supervisor has finished with the first by then
    assert fake._pool.supervisor.workers[0].lifecycle.deadline > time.perf_counter() + PATIENCE
    saving.open()
    assert isinstance(pair.second.exception(), TaskInterruptedError)
    assert fake.submit(os.getpid).result() == pid and pair.count_starts() == [1, 1]


def through_pinned_buffer(number, size):
    """As a plain loop may, whose `.cpu()` has waited for the last copy."""
    if "pinned" not in kept():
        time.sleep(0.001)  # as pinning takes
        kept()["pinned"] = torch.empty(size, pin_memory=True)
    return kept()["pinned"].fill_(number).cuda(non_blocking=True) + 1


@pytest.mark.parametrize("chunksize", [1, 4])
@pytest.mark.parametrize("size", [1, 1000])
def test_tasks_that_refill_a_pinned_buffer_are_not_launched_ahead(size, chunksize):
    with FakeGPUPool(retries=1, initializer=count_every_task_as_slow) as executor:
        results = executor.map(through_pinned_buffer, range(12), [size] * 12, chunksize=chunksize)
        assert [result.unique().item() for result in results] == list(range(1, 13))


@pytest.mark.parametrize(("size", "chunksize"), [(SMALL, 8), (LARGE, 1)])
def test_a_result_in_a_storage_that_tasks_keep_is_copied_in_time(fake, size, chunksize):
    def refill(number):
        if ("storage", size) not in kept():
            kept()["storage", size] = torch.empty(size, device="cuda").untyped_storage()
        return torch.empty(0, device="cuda").set_(kept()["storage", size], 0, (size,), (1,)).fill_(number)

    assert [result.unique().item() for result in fake.map(refill, range(8), chunksize=chunksize)] == list(range(8))
    assert fake.take_races() == []


@pytest.mark.parametrize(("size", "chunksize"), [(SMALL, 8), (LARGE, 1)])
def test_so_is_a_result_in_memory_that_is_not_its_storages_own(fake, size, chunksize):
    results = fake.map(refill_through_dlpack, [size] * 8, range(8), chunksize=chunksize)
    assert [result.unique().item() for result in results] == list(range(8))
    assert fake.take_races() == []


@pytest.mark.parametrize("seed", range(3))
def test_a_download_that_the_next_tasks_crash_has_cost_is_not_lost_again(fake, gates, seed):
    start, started = gates(), gates()
    fake.submit(kernels.reseed, seed)
    fake.submit(start.hold)
    view = fake.options(retries=1)
    before, crash = view.submit(add_one, torch.zeros(LARGE), started), view.submit(die)
    start.open()
    assert isinstance(crash.exception(), WorkerCrashedError)
    assert value_of(before) == 1 and len(started.arrivals()) <= 2


def test_the_host_sees_what_the_last_items_kernels_wrote_to_shared_memory():
    def count(on_device, on_host):
        seen = on_host.item()
        on_device += 1
        return seen

    total = share(torch.zeros(1), writable=True)
    with FakeGPUPool() as executor:
        assert list(executor.map(count, [total] * 6, [total.numpy()] * 6, chunksize=6)) == list(range(6))


def driver_calls():
    return driver.load().calls.copy()


def kept_as_view(x):
    kept()["view"] = (result := x + 1)[:1]
    return result


@pytest.mark.parametrize(
    ("function", "copies"),
    [
        pytest.param(lambda x: x + 1, 0, marks=needs_use_counts),
        (lambda x: kept().setdefault("result", x + 1), 1),
        (kept_as_view, 1),
    ],
)
def test_a_large_result_is_copied_on_the_gpu_only_if_a_later_task_could_reach_it(fake, function, copies):
    before = fake.submit(driver_calls).result()
    assert value_of(fake.submit(function, torch.zeros(LARGE))) == 1
    assert (fake.submit(driver_calls).result() - before)["cuMemcpyDtoDAsync_v2"] == copies


def test_a_torch_that_cannot_count_a_storages_users_takes_none_for_private(tmp_path):
    source = """
        import torch
        vars(torch._C).pop("_storage_Use_Count", None)
        from gpupool._internals import of_torch
        print(of_torch.has_storage_to_itself(torch.zeros(1)))
    """
    assert run_script(tmp_path, source).stdout.strip() == "False"


# Within a chunk.


@needs_use_counts
def test_a_chunk_of_small_tensors_is_one_upload_and_one_download(fake):
    inputs = [torch.full((SMALL,), float(i)) for i in range(20)]
    before = fake.submit(driver_calls).result()
    results = list(fake.map(torch.neg, inputs, chunksize=20))
    calls = fake.submit(driver_calls).result() - before
    assert all(map(torch.equal, results, [-x for x in inputs]))
    assert {name: count for name, count in calls.items() if "Memcpy" in name} == {"cuMemcpyBatchAsync_v2": 2}


def test_each_item_of_a_chunk_has_a_storage_of_its_own(fake):
    def look(x):
        return x.untyped_storage().nbytes(), x._base is None, x._version

    assert set(fake.map(look, torch.ones(8, SMALL), chunksize=8)) == {(4 * SMALL, True, 0)}


def test_a_chunk_with_more_results_than_are_downloaded_at_once(fake):
    results = fake.map(lambda i: torch.full((15_000,), float(i), device="cuda"), range(150), chunksize=150)
    assert [result.unique().item() for result in results] == list(range(150))


def test_an_item_with_more_small_tensors_than_are_uploaded_at_once(fake):
    tensors = [torch.full((15_000,), float(i)) for i in range(150)]
    assert all(map(torch.equal, fake.submit(list, tensors).result(), tensors))


def test_a_chunk_does_not_hold_the_large_tensors_that_its_results_are_views_of():
    with FakeGPUPool(memory=32 << 20) as executor:
        rows = executor.map(lambda i: torch.full((512, 1024), float(i), device="cuda")[0], range(32), chunksize=32)
        assert [row.unique().item() for row in rows] == list(range(32))


def test_a_chunk_keeps_each_items_error_in_its_place(fake):
    def task(x, index):
        return x + 1 // (index % 3)

    got = list(fake.map(task, torch.zeros(7, SMALL), range(7), chunksize=7, return_exceptions=True))
    assert [type(one) for one in got[::3]] == [ZeroDivisionError] * 3
    assert [got[index].unique().item() for index in (1, 2, 4, 5)] == [1, 0, 1, 0]


def test_a_chunk_runs_one_item_ahead_of_its_kernels_and_no_more(fake, gates):
    started, kernel = gates(), gates()
    results = fake.map(add_one, torch.zeros(5, SMALL), [started] * 5, [kernel] + [None] * 4, chunksize=5)
    started.wait_for(2)
    kernel.wait_for()
    assert len(started.arrivals()) == 2
    kernel.open()
    assert [result.unique().item() for result in results] == [1] * 5


def test_a_fault_in_a_chunk_gives_no_result_of_it(fake, gate):
    faults = [index == 1 for index in range(8)]
    got = list(
        fake.map(add_one, torch.zeros(8, SMALL), [gate] * 8, [None] * 8, faults, chunksize=4, return_exceptions=True)
    )
    assert [type(one) for one in got] == [WorkerCrashedError] * 4 + [torch.Tensor] * 4


def test_another_items_exception_is_not_given_as_the_stack_of_a_fault(fake):
    def task(index):
        return 1 // index if index == 0 else kernels.fault()

    message = str(next(fake.map(task, [1, 0], chunksize=2, return_exceptions=True)))
    summary, heading, _ = message.split("\n", 2)
    assert "a chunk of 2 items" in summary and "ZeroDivisionError" in message
    assert heading == "This had just been raised when the fault showed:"


# In `map_batches`.


class Row:
    """Its batch knows it on the host, with no wait for the GPU."""

    def __init__(self, size):
        self.size = size

    def __call__(self, index):
        return {"name": str(index), "x": torch.full((self.size,), float(index))}


@pytest.mark.parametrize("size", [SMALL, LARGE // 2])
def test_map_batches_launches_a_batch_behind_another(fake, gates, size):
    hung, kernel = gates(), gates()

    def function(batch):
        """The first that has another waiting behind it hangs, until that one has started."""
        if hung.arrivals():
            kernel.open()
        elif is_another_batch_coming():
            return add_one(batch["x"], hung, kernel)
        return batch["x"] + 1

    rows = fake.map_batches(function, range(100), batch_size=4, preprocess=Row(size))
    assert [row.unique().item() for row in rows] == list(range(1, 101))
    assert hung.arrivals() and fake.take_races() == []


def is_another_batch_coming():
    """It gives the CPU workers a moment, but they may need this worker to feed them first."""
    (runner,) = [one for one in gc.get_objects() if type(one) is Runner]
    time.sleep(0.2)
    return any(run.action[0] == RUN for run in runner.upcoming())


@pytest.mark.parametrize("harm", [kernels.fault, die])
def test_in_map_batches_one_bad_item_still_fails_alone(fake, harm):
    def function(batch):
        if "21" in batch["name"]:
            harm()
        return batch["x"] + 1

    got = list(fake.map_batches(function, range(60), batch_size=4, preprocess=Row(SMALL), return_exceptions=True))
    assert isinstance(got.pop(21), WorkerCrashedError)
    assert [row.unique().item() for row in got] == [index + 1 for index in range(60) if index != 21]
