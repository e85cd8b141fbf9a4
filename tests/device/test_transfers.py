"""Copies overlap with kernels, and no value is ever caught half-way."""

import pytest
import torch

from gpupool import WorkerCrashedError
from tests.support.tasks import SMALL, hold_the_gil, kept, refill, refill_through_dlpack

pytestmark = pytest.mark.gpu

# 64 MiB of float32 takes far longer to cross the link than to overwrite.
HUGE = 2**24
# About 20 ms, in the clock cycles that `torch.cuda._sleep` counts.
A_WHILE = 40_000_000


def only_value(tensor):
    low, high = tensor.aminmax()
    assert low == high
    return low.item()


@pytest.mark.parametrize(("size", "chunksize"), [(HUGE, 1), (SMALL, 8)])
@pytest.mark.parametrize("task", [refill, refill_through_dlpack])
def test_a_result_survives_the_next_task_overwriting_its_memory(solo, task, size, chunksize):
    assert [only_value(got) for got in solo.map(task, [size] * 8, range(8), chunksize=chunksize)] == list(range(8))


def test_large_arguments_and_results_in_flight_do_not_mix(pool):
    def task(x):
        torch.cuda._sleep(A_WHILE // 10)
        return x + 1

    inputs = (torch.full((HUGE // (1 + i % 4),), float(i)) for i in range(24))
    assert [only_value(got) for got in pool.map(task, inputs, buffersize=8)] == list(range(1, 25))


def test_a_large_result_arrives_while_the_next_task_holds_the_gil(solo, gates):
    start, end = gates(), gates()
    solo.submit(start.hold)
    first, second = solo.submit(refill, HUGE, 3), solo.submit(hold_the_gil, end)
    start.open()
    assert only_value(first.result(timeout=20)) == 3
    assert not second.done()


@pytest.mark.parametrize("size", [SMALL, HUGE])
def test_a_result_still_being_computed_on_a_side_stream_is_waited_for(solo, size):
    def task(x):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(A_WHILE)
            return x + 1

    inputs = [torch.full((size,), float(i)) for i in range(3)]
    assert [only_value(got) for got in solo.map(task, inputs)] == [1, 2, 3]


def test_a_tasks_kernels_finish_before_the_next_task_starts(solo):
    def launch():
        kept()["side"] = torch.cuda.Stream()
        with torch.cuda.stream(kept()["side"]):
            torch.cuda._sleep(A_WHILE)

    solo.submit(launch)
    assert solo.submit(lambda: kept().pop("side").query()).result()


def test_a_task_that_changes_the_current_stream_does_not_spoil_later_ones(solo):
    def task(x):
        result = x + 1
        torch.cuda.set_stream(torch.cuda.Stream())
        return result

    inputs = [torch.full((HUGE,), float(i)) for i in range(4)]
    assert [only_value(got) for got in solo.map(task, inputs)] == [1, 2, 3, 4]


def test_arguments_and_results_do_not_pile_up_on_the_device(solo):
    before = solo.submit(torch.cuda.memory_allocated).result()
    assert all(only_value(got) == -1 for got in solo.map(torch.neg, [torch.ones(HUGE // 4)] * 20))
    assert solo.submit(torch.cuda.memory_allocated).result() - before < 4 * HUGE


def test_an_upload_ahead_spares_memory_that_queued_kernels_still_use(solo):
    def task(x):
        scratch = [x + 1 for _ in range(3)]
        torch.cuda._sleep(A_WHILE // 4)
        return sum(scratch)  # freed on return, long before the GPU reads it

    inputs = [torch.full((HUGE // 4,), float(i)) for i in range(16)]
    assert [only_value(got) for got in solo.map(task, inputs)] == [3 * (i + 1) for i in range(16)]


def test_the_next_task_may_overwrite_a_result_from_any_stream(solo):
    def task(value):
        with torch.cuda.stream(kept().setdefault("other", torch.cuda.Stream())):
            return refill(4 * HUGE, value)

    assert [only_value(got) for got in solo.map(task, range(12))] == list(range(12))


@pytest.mark.parametrize("size", [20_000, HUGE])
def test_an_argument_is_whole_on_any_stream(solo, size):
    def task(x):
        with torch.cuda.stream(kept().setdefault("other", torch.cuda.Stream())):
            return x[-1000:].sum().item()

    assert list(solo.map(task, [torch.full((size,), float(i)) for i in range(12)])) == list(range(0, 12_000, 1000))


def test_more_small_results_than_are_downloaded_at_once(solo):
    got = solo.submit(lambda: [torch.full((15_000,), float(i), device="cuda" if i % 7 else "cpu") for i in range(200)])
    assert list(map(only_value, got.result())) == list(range(200))


def test_a_fault_behind_a_large_result_is_its_own_tasks_and_no_result_is_wrong(new_pool):
    def task(x, index):
        return x + x[torch.tensor([index], device="cuda")]

    inputs, indices = [torch.full((HUGE,), float(i)) for i in range(8)], [0, 0, 0, 0, 2 * HUGE, 0, 0, 0]
    got = list(new_pool(devices=[0]).map(task, inputs, indices, return_exceptions=True))
    assert isinstance(got[4], WorkerCrashedError) and "ruined the CUDA context" in str(got[4])
    assert [only_value(got[i]) for i in (0, 1, 2, 5, 6, 7)] == [0, 2, 4, 10, 12, 14]
    assert "leaving the GPU" in str(got[3]) if isinstance(got[3], WorkerCrashedError) else only_value(got[3]) == 6


AHEAD = {"with retries": ({"retries": 1}, 1), "in chunks": ({}, 5)}


@pytest.mark.parametrize("size", [SMALL, 20_000, HUGE // 8])
@pytest.mark.parametrize(("options", "chunksize"), AHEAD.values(), ids=AHEAD)
def test_launching_ahead_mixes_no_values_on_any_stream(solo, options, chunksize, size):
    def task(x):
        turn = kept()["turn"] = 1 - kept().get("turn", 0)
        side = kept().setdefault(("stream", turn), torch.cuda.Stream())
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            static = kept().setdefault(("static", size), torch.empty_like(x))
            torch.cuda._sleep(A_WHILE // 20 * turn)
            return static.copy_(x + 1)

    inputs = [torch.full((size,), float(i)) for i in range(20)]
    results = solo.options(**options).map(task, inputs, chunksize=chunksize)
    assert list(map(only_value, results)) == list(range(1, 21))


@pytest.mark.parametrize(("options", "chunksize"), AHEAD.values(), ids=AHEAD)
def test_the_next_item_starts_while_kernels_run(new_pool, options, chunksize):
    def task(x):
        was_busy = not torch.cuda.current_stream().query()
        torch.cuda._sleep(A_WHILE)
        return x + 1, was_busy

    # `item()` pins a few bytes, which must not be taken for a buffer of the tasks'.
    executor = new_pool(devices=[0], initializer=lambda: torch.ones(1, device="cuda").double().item(), **options)
    results = list(executor.map(task, torch.arange(10.0)[:, None], chunksize=chunksize))
    assert [x.item() for x, _ in results] == list(range(1, 11))
    assert [was_busy for _, was_busy in results[6:]] == [True] * 4


@pytest.mark.parametrize(("options", "chunksize"), AHEAD.values(), ids=AHEAD)
def test_a_graph_may_be_captured_and_replayed_ahead(new_pool, options, chunksize):
    def task(x):
        if x.numel() > SMALL and "graph" not in kept():
            graph, static = torch.cuda.CUDAGraph(), torch.zeros_like(x)
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                kept()["graph"] = graph, static, static + 1
                graph.capture_end()
        torch.cuda._sleep(A_WHILE // 10)
        if "graph" not in kept():
            return x + 1
        graph, static, output = kept()["graph"]
        static.copy_(x)
        graph.replay()
        return output

    inputs = [torch.full((SMALL + (i > 6),), float(i)) for i in range(20)]
    results = new_pool(devices=[0], **options).map(task, inputs, chunksize=chunksize)
    assert list(map(only_value, results)) == list(range(1, 21))


@pytest.mark.parametrize(("options", "chunksize"), AHEAD.values(), ids=AHEAD)
def test_a_pinned_scalar_is_not_refilled_before_it_has_been_copied(new_pool, options, chunksize):
    def task(number):
        if "pinned" not in kept():
            kept()["pinned"] = torch.empty(1, pin_memory=True)
        torch.cuda._sleep(A_WHILE // 10)
        return kept()["pinned"].fill_(number).cuda(non_blocking=True)

    results = new_pool(devices=[0], **options).map(task, range(10), chunksize=chunksize)
    assert list(map(only_value, results)) == list(range(10))


def test_moving_a_huge_result_is_no_running_time(new_pool):
    executor = new_pool(devices=[0], task_timeout=0.3, initializer=refill, initargs=(2**30, 0))
    assert executor.submit(refill, 2**30, 7).result()[-1] == 7
