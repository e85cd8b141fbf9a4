"""`map_unordered`."""

import concurrent.futures as cf
import itertools
import operator
import weakref

import pytest
import torch

from tests.support.gates import eventually

pytestmark = pytest.mark.also_ray


def test_a_slow_item_holds_up_no_other(pool, gate):
    results = pool.map_unordered(lambda i: gate.hold("slow") if i == 0 else -i, range(6))
    assert dict(itertools.islice(results, 5)) == {i: -i for i in range(1, 6)}
    gate.open()
    assert list(results) == [(0, "slow")]


def test_nor_does_it_use_up_the_buffer(pool, gate):
    results = pool.map_unordered(lambda i: gate.hold(i) if i == 0 else i, itertools.count(), buffersize=3, timeout=30)
    first = dict(itertools.islice(results, 20))  # which twenty is not promised
    assert len(first) == 20 and 0 not in first and list(first) == list(first.values())
    gate.open()
    results.close()


@pytest.mark.parametrize("options", [{}, {"chunksize": 4}, {"buffersize": 1}, {"chunksize": 3, "buffersize": 2}])
@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("count", [0, 10])
def test_each_item_comes_once_with_its_index(pool, count, kind, options):
    results = pool.map_unordered(operator.mul, kind(range(count)), kind(range(5, 50)), **options)
    assert sorted(results) == [(i, i * (i + 5)) for i in range(count)]


def test_an_error_is_raised_or_yielded_at_its_index(pool):
    with pytest.raises(ValueError, match="two"):
        list(pool.map_unordered(int, ["1", "two", "3"]))
    results = dict(pool.map_unordered(int, ["1", "two", "3"], chunksize=2, return_exceptions=True))
    assert isinstance(results.pop(1), ValueError) and results == {0: 1, 2: 3}


def test_a_timeout(pool, gate):
    with pytest.raises(cf.TimeoutError):
        next(pool.map_unordered(gate.hold, [0], timeout=0.05))


def test_closing_cancels_the_rest(solo, gate):
    results = solo.map_unordered(lambda i: i and gate.hold(), range(50))
    assert next(results) == (0, 0)
    gate.wait_for()
    results.close()
    gate.open()
    solo.submit(int).result()
    assert len(gate.arrivals()) == 1


@pytest.mark.parametrize("method", ["map", "map_unordered"])
def test_an_endless_source_is_drawn_as_it_is_read_and_nothing_is_kept(pool, method):
    def source():
        for i in itertools.count():
            drawn.append(weakref.ref(item := torch.full((4,), i)))
            yield item

    drawn, read = [], []
    results = getattr(pool, method)(torch.neg, source(), buffersize=4)
    for result in itertools.islice(results, 300):
        read.append(weakref.ref(result if method == "map" else result[1]))
        assert len(drawn) <= len(read) + 5
    eventually(lambda: sum(one() is not None for one in drawn + read) <= 12, "old values to be freed", patience=5)
    results.close()
