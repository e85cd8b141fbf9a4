"""Copies overlap with kernels, and no value is ever caught half-way."""

import pytest
import torch

from tests.support.tasks import SMALL, hold_the_gil, kept, refill

pytestmark = pytest.mark.gpu

# 64 MiB of float32 takes far longer to cross the link than to overwrite.
HUGE = 2**24
# About 20 ms, in the clock cycles that `torch.cuda._sleep` counts.
A_WHILE = 40_000_000


def only_value(tensor):
    low, high = tensor.aminmax()
    assert low == high
    return low.item()


def test_a_large_result_survives_the_next_task_overwriting_its_storage(solo):
    assert [only_value(got) for got in solo.map(refill, [HUGE] * 8, range(8))] == list(range(8))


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
