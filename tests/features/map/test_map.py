"""`map`: its order, its arguments, and which items run."""

import concurrent.futures as cf
import gc
import itertools
import operator

import numpy as np
import pytest
import torch

from gpupool import GPUPoolExecutor
from tests.support.tasks import identity, throw

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("buffersize", [None, 1, 3])
@pytest.mark.parametrize("chunksize", [1, 4, 100])
def test_results_are_those_of_the_builtin(pool, chunksize, buffersize):
    results = pool.map(pow, range(30), iter(range(21)), chunksize=chunksize, buffersize=buffersize)
    assert list(results) == list(map(pow, range(30), range(21)))


@pytest.mark.parametrize(
    "iterables",
    [(), ([],), ([1, 2], ()), ((1, 2, 3), [4, 5]), ("ab", {"k": 1, "l": 2})],
    ids=["none", "empty", "one empty", "uneven", "str and dict"],
)
def test_iterables_are_zipped(pool, iterables):
    assert list(pool.map(lambda *items: items, *iterables)) == list(zip(*iterables, strict=False))


def test_an_endless_iterable_ends_with_the_shortest(pool):
    assert list(pool.map(lambda *items: items, itertools.count(), [7, 8])) == [(0, 7), (1, 8)]


@pytest.mark.parametrize("chunksize", [1, 3])
@pytest.mark.parametrize("kind", [torch.from_numpy, np.asarray])
def test_a_matrix_is_mapped_by_rows(pool, kind, chunksize):
    matrix = kind(np.arange(28.0).reshape(7, 4))
    rows = list(pool.map(lambda row: row * 2, matrix, chunksize=chunksize))
    assert {type(row) for row in rows} == {type(matrix)}
    assert [row.tolist() for row in rows] == (matrix * 2).tolist()


def test_results_keep_their_order_when_tasks_end_out_of_order(pool, gate):
    results = pool.map(lambda i: gate.hold(i) if i == 0 else (i == 9 and gate.open()) or i, range(10))
    assert list(results) == list(range(10))


def test_a_result_is_yielded_before_later_tasks_end(solo, gate):
    results = solo.map(lambda i: gate.hold(i) if i else i, range(2), timeout=30)
    assert next(results) == 0
    gate.open()
    assert list(results) == [1]


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [("chunksize", 0, ValueError), ("buffersize", 0, ValueError), ("buffersize", 2.0, TypeError)],
)
def test_a_bad_option_is_refused_at_the_call(pool, option, value, error):
    with pytest.raises(error, match=option):
        pool.map(abs, [1], **{option: value})


def test_something_that_is_not_iterable_is_refused_at_the_call(pool):
    with pytest.raises(TypeError):
        pool.map(abs, 5)


def test_an_iterator_is_drawn_at_the_call(pool):
    items = iter(range(100))
    results = pool.map(identity, items)
    assert next(items, None) is None
    assert list(results) == list(range(100))


def test_buffersize_draws_only_as_results_are_read(pool):
    drawn = []
    results = pool.map(identity, (drawn.append(i) or i for i in itertools.count()), buffersize=3)
    assert len(drawn) == 3
    assert list(itertools.islice(results, 10)) == list(range(10))
    assert 12 <= len(drawn) <= 13
    results.close()


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize(("buffersize", "runs"), [(None, 300), (2, 2)])
def test_unread_items_run_unless_the_map_is_lazy(new_pool, gate, kind, buffersize, runs):
    with new_pool() as executor:
        executor.map(lambda _: gate.arrive(), kind(range(300)), buffersize=buffersize)
        gc.collect()
    assert len(gate.arrivals()) == runs


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("ending", ["close", "drop", "error", "timeout"])
def test_ending_part_way_cancels_the_rest(solo, gate, kind, ending):
    def task(i):
        if i == 0:
            return throw(KeyError()) if ending == "error" else 0
        return gate.hold()

    results = solo.map(task, kind(range(50)), timeout=0.05 if ending == "timeout" else None)
    if ending in ("error", "timeout"):
        with pytest.raises(KeyError if ending == "error" else cf.TimeoutError):
            list(results)
    else:
        assert next(results) == 0
        if ending == "close":
            results.close()
        else:
            del results
    gate.open()
    solo.submit(int).result()
    assert len(gate.arrivals()) <= 1


def test_an_error_in_the_input_is_raised_and_cancels_the_rest(solo, gate):
    def items():
        yield from range(20)
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        solo.map(gate.hold, items())
    gate.open()
    solo.submit(int).result()
    assert len(gate.arrivals()) <= 1


@pytest.mark.parametrize("chunksize", [1, 4])
def test_an_error_is_raised_in_its_place(pool, chunksize):
    results = pool.map(operator.floordiv, [6] * 6, [1, 2, 0, 3, 6, 1], chunksize=chunksize)
    assert [next(results), next(results)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_task_that_raises_stop_iteration_does_not_end_the_map_in_silence(pool):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(pool.map(lambda _: next(iter([])), range(1)))


@pytest.mark.parametrize("buffersize", [None, 2])
def test_the_iterator_keeps_its_pool_alive(buffersize):
    results = GPUPoolExecutor(devices="cpu").map(identity, range(20), buffersize=buffersize)
    gc.collect()
    assert list(results) == list(range(20))


def test_results_can_be_read_after_shutdown(new_pool):
    with new_pool() as executor:
        results = executor.map(identity, list(range(500)))
    assert list(results) == list(range(500))


@pytest.mark.parametrize(("buffersize", "cancel"), [(2, False), (None, True)], ids=["lazy", "cancelled"])
def test_a_map_cut_short_by_shutdown_says_so(new_pool, gate, buffersize, cancel):
    executor = new_pool()
    results = executor.map(gate.hold, list(range(500)), buffersize=buffersize)
    executor.shutdown(wait=False, cancel_futures=cancel)
    gate.open()
    with pytest.raises((RuntimeError, cf.CancelledError)):
        list(results)
