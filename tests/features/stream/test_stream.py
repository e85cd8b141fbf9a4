"""`stream`: iterating over what a worker yields."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import CancelledError

import pytest
import torch

from gpupool import GPUPoolError, TaskInterruptedError, WorkerCrashedError, current_worker
from tests.support.faults import die
from tests.support.memory import backing
from tests.support.tasks import LARGE, SMALL, throw

pytestmark = pytest.mark.contract


def take(stream, count):
    return list(itertools.islice(stream, count))


@pytest.fixture
def ended(gates):
    return gates()


@pytest.fixture
def count(gate, ended):
    """An endless producer, which arrives at `gate` before each item and at `ended` in its `finally`."""

    def count():
        try:
            for number in itertools.count():
                gate.arrive()
                yield number
        finally:
            ended.arrive()

    return count


@pytest.mark.smoke
@pytest.mark.parametrize("items", [[], [None, 0, StopIteration, {"a": ()}], list(range(300))], ids=len)
def test_items_arrive_in_order_and_then_it_ends(solo, items):
    stream = solo.stream(lambda items: (yield from items), items)
    assert iter(stream) is stream
    assert (list(stream), list(stream)) == (items, [])
    stream.close()


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_arguments_are_copied_and_last_and_a_producer_may_reuse_its_buffer(solo, size):
    def produce(buffer):
        assert buffer.device == current_worker().device
        for _ in range(8):
            yield buffer.add_(1)

    stream, items = solo.stream(produce, start := torch.zeros(size), buffersize=3), []
    start.fill_(-50)
    for item in stream:
        items.append(item)
        solo.submit(torch.neg, start).result()
    assert [(item.device.type, item.unique().tolist()) for item in items] == [("cpu", [i + 1]) for i in range(8)]


def test_an_item_is_detached(solo):
    (item,) = solo.stream(lambda: (yield torch.ones(2, requires_grad=True) * 2))
    assert (item.tolist(), item.grad_fn) == ([2, 2], None)


def test_items_are_on_the_cpu_whatever_the_callers_default_device(solo):
    def produce():
        while True:
            yield torch.ones(1, 30)

    with torch.device("meta"):
        items = take(solo.stream(produce), 10)
    assert [item.tolist() for item in items] == [[[1] * 30]] * 10


def test_an_item_arrives_while_the_producer_works_on_the_next(solo, gate):
    stream = solo.stream(lambda: (step() for step in (int, lambda: gate.hold(1))))
    assert next(stream) == 0
    gate.open()
    assert list(stream) == [1]


@pytest.mark.parametrize("buffersize", [1, 5])
def test_a_slow_reader_holds_the_producer_back_and_frees_its_worker(solo, count, gate, buffersize):
    stream = solo.stream(count, buffersize=buffersize)
    for read in range(1, 4):
        assert next(stream) == read - 1
        gate.wait_for(read - 1 + buffersize)
        for _ in range(10):
            solo.submit(int).result()
        assert len(gate.arrivals()) <= read + buffersize + 1
    stream.close()


@pytest.mark.parametrize("size", [30, LARGE])
def test_an_endless_stream_of_ones_never_gives_zeros(solo, size):
    def ones():
        while True:
            yield torch.ones(1, size, device=current_worker().device)

    with contextlib.closing(solo.stream(ones)) as stream:
        assert [item.sum().item() for item in itertools.islice(stream, 200)] == [size] * 200


@pytest.mark.smoke
def test_large_items_go_through_a_few_blocks_of_shared_memory(solo):
    places = set()
    for number, item in enumerate(solo.stream(lambda: (torch.full((LARGE,), i) for i in range(100)))):
        assert item[0] == item[-1] == number
        places.add(backing(item))
    assert number == 99 and None not in places and len(places) < 25


def test_one_worker_can_map_over_its_own_stream(solo, count):
    assert list(solo.map(abs, solo.stream(lambda: (-i for i in range(30))))) == list(range(30))
    assert take(solo.map(str, solo.stream(count), buffersize=2), 3) == ["0", "1", "2"]


def test_more_streams_than_workers_each_stay_on_one(pool):
    streams = [pool.stream(lambda: ((os.getpid(), i) for i in range(10))) for _ in range(5)]
    for items in zip(*zip(*streams, strict=True), strict=True):
        assert items == tuple((items[0][0], i) for i in range(10))


def test_a_producer_and_the_tasks_between_its_items_each_keep_their_own_modes(solo):
    def modes():
        return torch.is_grad_enabled(), torch.get_default_dtype(), torch.empty(0).device.type

    def produce():
        torch.set_default_device("meta")
        torch.set_default_dtype(torch.float64)
        for _ in range(5):
            yield modes()

    with torch.no_grad():
        stream = solo.stream(produce, buffersize=1)
    seen = [(item, solo.submit(modes).result()) for item in stream]
    assert seen == [((False, torch.float64, "meta"), (True, torch.float32, "cpu"))] * 5


def test_a_producer_keeps_the_globals_of_its_own_call(solo, cell):
    cell("value = 'old'\ndef read(): return value\ndef produce():\n    for _ in range(5): yield value")
    stream = solo.stream(cell.produce, buffersize=1)
    cell("value = 'new'")
    assert [(item, solo.submit(cell.read).result()) for item in stream] == [("old", "new")] * 5


@pytest.mark.parametrize("how", ["close", "drop", "shutdown", "interrupt"])
def test_ending_it_early_runs_the_generators_finally(new_pool, count, ended, how):
    executor = new_pool()
    stream = executor.stream(count)
    assert take(stream, 3) == [0, 1, 2] and not ended.arrivals()
    if how == "close":
        stream.close()
        assert list(stream) == []
    elif how == "drop":
        del stream
    else:
        getattr(executor, how)()
        with pytest.raises(RuntimeError if how == "shutdown" else (TaskInterruptedError, CancelledError)):
            take(stream, 10)
    pids = ended.wait_for()
    assert len(pids) == 1 and (how == "shutdown" or pids == [executor.submit(os.getpid).result()])


def test_a_stream_closed_before_its_turn_never_starts(solo, count, gate, gates):
    busy = gates()
    solo.submit(busy.hold)
    solo.stream(count).close()
    busy.open()
    solo.submit(int).result()
    assert not gate.arrivals()


def test_an_interrupt_stops_a_producer_in_the_middle_of_an_item(new_pool, gate):
    executor = new_pool()
    stream = executor.stream(lambda: (yield gate.hold()))
    pids = gate.wait_for()
    executor.interrupt()
    with pytest.raises(TaskInterruptedError):
        next(stream)
    assert [executor.submit(os.getpid).result()] == pids


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize(
    ("last", "error"),
    [(lambda: throw(KeyError()), KeyError), (die, WorkerCrashedError), (threading.Lock, GPUPoolError)],
    ids=["exception", "crash", "an item that does not pickle"],
)
def test_a_failure_comes_after_the_items_before_it_and_none_is_repeated(new_pool, gate, size, last, error):
    def produce():
        yield from (torch.full((size,), i) for i in range(3))
        gate.arrive()
        yield last()

    executor = new_pool(retries=1)
    stream = executor.stream(produce, buffersize=8)
    gate.wait_for()
    assert executor.submit(int).result() == 0
    assert [item[-1].item() for item in take(stream, 3)] == [0, 1, 2]
    with pytest.raises(error):
        next(stream)
    assert list(stream) == []


def test_a_paused_stream_fails_when_another_task_kills_its_worker(new_pool, count):
    executor = new_pool()
    stream = executor.stream(count)
    next(stream)
    executor.submit(die).exception()
    with pytest.raises(WorkerCrashedError):
        take(stream, 10)


def test_a_worker_is_not_retired_under_its_stream(new_pool):
    executor = new_pool(max_tasks_per_child=2)
    assert list(executor.map(abs, executor.stream(lambda: (-i for i in range(9))), buffersize=1)) == list(range(9))


def test_what_is_refused(new_pool, count):
    executor = new_pool()
    with pytest.raises(ValueError, match="buffersize"):
        executor.stream(count, buffersize=0)
    with pytest.raises(TypeError):
        list(executor.stream(int))
    executor.shutdown()
    with pytest.raises(RuntimeError, match="shutdown"):
        executor.stream(count)
