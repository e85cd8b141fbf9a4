"""Workers that cannot start: the rest go on, the cause is told, and nothing restarts for ever."""

import concurrent.futures as cf
import functools
from concurrent.futures.process import BrokenProcessPool

import pytest

from gpupool import BrokenPoolError, GPUPoolError, WorkerCrashedError, current_worker
from tests.support.faults import SEGFAULT_WORDS, OnUnpickle, die, segfault, warned
from tests.support.gates import PATIENCE, eventually
from tests.support.tasks import throw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# How to fail, what the message must say, and how many starts it takes to give up.
failures = pytest.mark.parametrize(
    ("failure", "cause", "attempts"),
    [
        (functools.partial(throw, OSError("no such weights")), "no such weights", 1),
        (functools.partial(throw, SystemExit("wrong driver")), "wrong driver", 1),
        (segfault, SEGFAULT_WORDS, 3),
    ],
    ids=["raises", "exits", "crashes"],
)


@failures
def test_an_initializer_that_fails_everywhere_breaks_the_pool(new_pool, gate, failure, cause, attempts):
    executor = new_pool(2, initializer=lambda: gate.hold() or failure())
    futures = [executor.submit(int) for _ in range(20)]
    results = executor.map(abs, list(range(500)))
    gate.open()
    assert not cf.wait(futures, PATIENCE).not_done
    for error in (future.exception() for future in futures):
        assert all(isinstance(error, kind) for kind in (BrokenPoolError, BrokenProcessPool, GPUPoolError))
        assert cause in str(error)
    with pytest.raises(BrokenPoolError, match=cause):
        list(results)
    with pytest.raises(BrokenPoolError, match=cause):
        executor.submit(int)
    executor.shutdown()
    assert len(gate.arrivals()) == 2 * attempts


@failures
def test_one_worker_that_cannot_start_is_left_out_with_a_warning(new_pool, gate, failure, cause, attempts):
    def initializer():
        if current_worker().rank == 0:
            gate.arrive()
            failure()

    with (
        pytest.warns(RuntimeWarning, match=cause) as caught,
        new_pool(2, initializer=initializer) as executor,
    ):
        eventually(lambda: executor.submit(int).result() or warned(caught), "the warning")
        assert set(executor.map(lambda _: current_worker().rank, range(50))) == {1}
    assert len(gate.arrivals()) == attempts


def test_only_deaths_in_a_row_are_final(new_pool, gates):
    def initializer():
        starts.arrive()
        if len(starts.arrivals()) % 3:
            die()

    starts = gates()
    executor = new_pool(initializer=initializer)
    assert isinstance(executor.submit(die).exception(), WorkerCrashedError)
    assert executor.submit(abs, -1).result() == 1
    assert len(starts.arrivals()) == 6


def test_a_replacement_that_cannot_start_breaks_the_pool(new_pool, gate):
    def initializer():
        gate.arrive()
        if len(gate.arrivals()) > 1:
            raise OSError("fell off the bus")

    executor = new_pool(initializer=initializer)
    doomed, waiting = executor.submit(lambda: gate.hold() or die()), executor.submit(int)
    gate.open()
    assert isinstance(doomed.exception(), WorkerCrashedError)
    with pytest.raises(BrokenPoolError, match="fell off the bus"):
        waiting.result()


@pytest.mark.also_windows
def test_initargs_that_will_not_unpickle_give_their_cause(new_pool):
    poison = OnUnpickle(functools.partial(throw, ImportError("no such package")))
    with pytest.raises(BrokenPoolError, match="no such package"):
        new_pool(initializer=id, initargs=(poison,)).submit(int).result()
