"""The supervisor's thread runs none of the user's code, whichever feature brings it."""

import contextlib
import gc
import logging
import pickle
import threading
import warnings
from collections import OrderedDict
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from gpupool._pool.errands.data_pickles import is_only_data
from tests.pool.errands import spies
from tests.pool.errands.spies import Failure, Item, Result, noisy, quiet
from tests.support.gates import eventually

EVERYWHERE = {"__reduce__", "__setstate__", "exception", "item's __del__", "result's __del__"}
EVERYWHERE |= {"write", "emit", "showwarning", "category"}


@contextlib.contextmanager
def spied_on(kinds):
    """Checks that each of these kinds of code has run, and that none has on a supervisor."""
    logger, handler = logging.getLogger("spied"), spies.Handler()
    gc.collect()
    gc.disable()  # the collector runs finalizers on whichever thread it likes
    spies.seen.clear()
    logger.addHandler(handler)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(spies.Stream("write")),
            contextlib.redirect_stderr(spies.Stream("tqdm")),
        ):
            warnings.simplefilter("always")
            warnings.showwarning = lambda *args: spies.note("showwarning")
            yield
            eventually(lambda: kinds <= {kind for kind, _ in spies.seen.copy()}, f"all of {kinds} in {spies.seen}")
    finally:
        logger.removeHandler(handler)
        gc.enable()
    assert {kind for kind, thread in spies.seen if thread == "gpupool-supervisor"} == set()


def items(*numbers):
    return [Item(number) for number in numbers]


def numbers_of(results):
    return [type(result) if isinstance(result, Exception) else result.number for result in results]


def test_submit(pool):
    with spied_on(EVERYWHERE | {"__str__"}):
        assert pool.submit(noisy, Item(1)).result().number == 1
        assert isinstance(pool.submit(noisy, Item(-1)).exception(), Failure)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_map(pool, tmp_path, has_checkpoint, monkeypatch):
    from gpupool._checkpoint.store import Store

    def spy(method):
        return lambda *args: spies.note("query") or method(*args)

    for name in ("find", "write", "close"):
        monkeypatch.setattr(Store, name, spy(getattr(Store, name)))
    options = {"progress": True, "return_exceptions": True, "checkpoint": tmp_path / "file" if has_checkpoint else None}
    with spied_on(EVERYWHERE | {"__str__", "tqdm"} | ({"query"} if has_checkpoint else set())):
        for _ in range(2):
            assert numbers_of(pool.map(noisy, items(1, -1, 2), **options)) == [1, Failure, 2]


def test_stream(pool):
    def produce(first):
        yield from map(noisy, [first, *items(2, -1)])

    with spied_on(EVERYWHERE):
        stream = pool.stream(produce, Item(1))
        assert numbers_of([next(stream), next(stream)]) == [1, 2]
        with pytest.raises(Failure):
            next(stream)


def test_run_all(pool):
    with spied_on(EVERYWHERE):
        assert numbers_of(pool.run_all(noisy, Item(1))) == [1, 1]
        with pytest.raises(Failure):
            pool.run_all(noisy, Item(-1))
        pool.run_all(print)  # behind the other rank's output


@pytest.mark.parametrize("stage", ["fn", "postprocess"])
def test_map_batches(solo, stage):
    def each(batch):
        return list(map(noisy, batch)) if stage == "fn" else batch

    options = {"postprocess": lambda item, _: noisy(item), "cpu_workers": 1} if stage == "postprocess" else {}
    with spied_on(EVERYWHERE | {"__repr__"}):
        results = solo.map_batches(each, items(1, -1, 2, 3), batch_size=2, return_exceptions=True, **options)
        assert numbers_of(results) == [1, Failure, 2, 3]


@pytest.mark.parametrize("work", ["future", "map", "cancelled map", "stream"])
def test_what_nobody_is_left_to_read_is_dropped_elsewhere(solo, gate, work):
    with spied_on({"item's __del__"} if work == "cancelled map" else {"result's __del__"}):
        held = solo.submit(gate.hold)
        if work == "future":
            solo.submit(quiet, Item(0))
        elif work == "stream":
            gate.open()
            stream = solo.stream(lambda: map(Result, range(9)), buffersize=2)
            eventually(lambda: spies.seen, "an item")
            del stream
        elif work == "map":
            solo.map(quiet, items(0, *[1] * 300))
        else:
            solo.map(quiet, items(*[1] * 1000))
            gate.wait_for()
            solo.interrupt()
        gate.open()
        held.exception()
        solo.submit(int).result()


def test_the_pools_own_warnings(new_pool):
    def fail():
        raise RuntimeError("CUDA out of memory")

    executor = new_pool(2)
    with spied_on({"showwarning"}):
        assert all(executor.submit(fail).exception() for _ in range(4))


def test_a_future_whose_lock_is_taken_holds_up_no_other(solo, gate):
    first, second = solo.submit(gate.hold, 1), solo.submit(threading.active_count)
    with first._condition:
        gate.open()
        assert second.result()
    assert first.result() == 1


@pytest.mark.parametrize(
    ("value", "is_data"),
    [
        ({"a": [1, 2.5, None, b"\x93"], "b": {3}}, True),
        (OrderedDict(path=Path("a"), number=np.float32(1), root=1j), True),
        ([Path("a"), Fraction(1, 2)], False),
        (np.dtype(float, metadata={"unit": Fraction}), False),
        (print, False),
    ],
)
def test_only_pickles_of_mere_data_are_quick(value, is_data):
    assert is_only_data(pickle.dumps(value, 5)) == is_data
