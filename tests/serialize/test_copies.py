"""What is copied and when, and how long a result lasts."""

import functools
import io
import itertools
import os

import numpy as np
import pytest
import torch

from tests.support.skips import needs_fork
from tests.support.tasks import LARGE, SMALL, identity, kept, refill

pytestmark = pytest.mark.contract

sizes = pytest.mark.parametrize("size", [SMALL, LARGE])


def churn(executor, size):
    """Send enough tensors there and back that any block which is free gets used again."""
    for _ in range(30):
        executor.submit(torch.neg, torch.ones(size)).result()


@sizes
@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_a_write_in_a_task_reaches_neither_the_caller_nor_another_task(solo, zeros, size):
    def task(x):
        x += 1
        return x

    x = zeros(size)
    results = [solo.submit(task, x).result(), *solo.map(task, [x, x]), *solo.map(task, x[None])]
    assert all((got == 1).all() for got in results)
    assert not x.any()


@sizes
def test_a_result_passed_back_in_is_copied_like_any_argument(solo, gate, size):
    result = solo.submit(torch.zeros, size).result()
    solo.submit(gate.hold)
    future = solo.submit(torch.Tensor.add_, result, 1)
    result.fill_(5)
    gate.open()
    assert (future.result().unique().item(), result.unique().item()) == (1, 5)


@sizes
@pytest.mark.parametrize("how", ["submit", "map", "chunks", "lazy map"])
def test_a_buffer_can_be_refilled_between_items(solo, gate, how, size):
    buffer, label = torch.empty(size), {}
    items = ((buffer.fill_(i), label.update(i=i) or label) for i in range(6))
    solo.submit(gate.hold)
    if how == "submit":
        results = (future.result() for future in [solo.submit(identity, item) for item in items])
    else:
        options = {"map": {}, "chunks": {"chunksize": 3}, "lazy map": {"buffersize": 3}}[how]
        results = solo.map(identity, items, **options)
    gate.open()
    assert [(x.unique().item(), label["i"]) for x, label in results] == [(i, i) for i in range(6)]


def test_map_keeps_its_own_copy_of_a_list(solo, gate):
    items = list(range(2000))
    results = solo.map(lambda i: i or gate.hold(i), items)
    items.clear()
    gate.open()
    assert list(results) == list(range(2000))


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_sequence_is_read_as_workers_have_room(solo, gate, kind):
    copies, payload = [], np.zeros(LARGE // 4)

    class Item:
        def __reduce__(self):
            copies.append(1)
            return identity, (payload,)

    results = solo.map(lambda item: gate.hold(len(item)), kind(Item() for _ in range(400)))
    gate.wait_for()
    assert len(copies) < 200
    gate.open()
    assert list(results) == [len(payload)] * 400


@pytest.mark.filterwarnings("ignore:.*deepcopy")
@pytest.mark.parametrize("route", ["closure", "partial", "repeat"])
def test_what_a_map_repeats_goes_once_to_each_worker(solo, route):
    def count(seen, item):
        seen.append(item)
        return len(seen)

    seen = []
    arguments = {
        "closure": [lambda item: count(seen, item)],
        "partial": [functools.partial(count, seen)],
        "repeat": [count, itertools.repeat(seen)],
    }[route]
    for _ in range(2):
        assert list(solo.map(*arguments, range(5))) == [1, 2, 3, 4, 5]
    assert seen == []


def test_a_counted_repeat_ends_the_map(solo):
    assert list(solo.map(pow, itertools.repeat(2, 3), range(10))) == [1, 2, 4]


def test_a_map_takes_its_function_as_it_was_at_the_call(solo, gate):
    offset = torch.zeros(LARGE)
    solo.submit(gate.hold)
    results = solo.map(functools.partial(lambda offset, i: offset[-1].item() + i, offset), [1, 2])
    offset.fill_(100)
    gate.open()
    assert list(results) == [1, 2]


def test_a_write_to_what_a_map_repeats_gets_a_warning(new_pool):
    total = torch.zeros(1)
    with pytest.warns(RuntimeWarning, match="deepcopy"), new_pool() as executor:
        sums = list(executor.map(functools.partial(lambda total, i: total.add_(i).item(), total), [1, 2, 3]))
    assert (sums, total.item()) == ([1, 3, 6], 0)


@sizes
def test_a_result_is_its_value_at_return(solo, size):
    results = list(solo.map(refill, [size] * 12, range(12)))
    assert [got.unique().item() for got in results] == list(range(12))


@sizes
def test_results_are_writable_and_outlive_later_tasks_and_the_pool(new_pool, size):
    with new_pool(devices=None) as executor:
        tensor, array = executor.submit(identity, (torch.full((size,), 7.0), np.full(size, 7.0))).result()
        only_a_view = executor.submit(torch.full, (size,), 7.0).result()[1:].numpy()
        churn(executor, size)
    for result in (tensor, array, only_a_view):
        result += 1
        assert (result == 8).all()


@sizes
def test_saving_a_result_writes_only_its_own_bytes(solo, size):
    result, _ = solo.submit(lambda: (torch.rand(size), torch.rand(LARGE))).result()
    file = io.BytesIO()
    torch.save(result, file)
    assert file.tell() < result.nbytes + 4096
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), result)


@sizes
def test_an_argument_that_a_task_keeps_is_never_overwritten(solo, size):
    arguments = torch.full((size,), 7.0), np.full(size, 7.0)
    solo.submit(lambda *both: kept().update(views=[x[1:] for x in both]), *arguments).result()
    churn(solo, size)
    assert solo.submit(lambda: [bool((x == 7).all()) for x in kept().pop("views")]).result() == [True, True]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@needs_fork
def test_a_result_that_a_fork_inherited_is_never_overwritten(new_pool, gate):
    executor = new_pool()
    result = executor.submit(np.full, LARGE, 7, "float32").result()
    if (child := os.fork()) == 0:
        try:
            gate.hold()
            os._exit(0 if (result == 7).all() else 1)
        finally:
            os._exit(2)
    del result
    churn(executor, LARGE)
    gate.open()
    assert os.waitpid(child, 0)[1] == 0
