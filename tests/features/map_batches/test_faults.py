"""One bad item fails alone, in any stage and in any way, and nothing is lost, doubled or misplaced."""

import contextlib
import os
import random
import threading
import time
from concurrent.futures import CancelledError

import psutil
import pytest
import torch

from gpupool import GPUPoolError, GPUPoolExecutor, TaskTimeoutError, TransferError, WorkerCrashedError
from tests.support.gates import eventually
from tests.support.tasks import identity, throw

pytestmark = pytest.mark.contract

BAD = 13
FAULTS = {
    "raises": (lambda: throw(ValueError("corrupt")), ValueError),
    "exits": (lambda: throw(SystemExit(1)), SystemExit),
    "crashes": (lambda: os._exit(3), WorkerCrashedError),
    "hangs": (lambda: time.sleep(600), TaskTimeoutError),
    "runs out of memory": (lambda: throw(torch.OutOfMemoryError()), torch.OutOfMemoryError),
}


@pytest.fixture(scope="module")
def timed():
    with GPUPoolExecutor(1, task_timeout=1) as executor:
        yield executor


def assert_only_bad_failed(results, kind, count=40):
    results = list(results)
    error = results.pop(BAD)
    assert results == [n for n in range(count) if n != BAD]
    assert isinstance(error, kind)
    return error


@pytest.mark.parametrize("stage", ["preprocess", "collate_fn", "fn", "postprocess"])
@pytest.mark.parametrize(("fault", "kind"), FAULTS.values(), ids=FAULTS)
def test_a_bad_item_fails_alone_and_is_named_with_its_stage(timed, notices, stage, fault, kind):
    def step(name, value, numbers):
        if name == stage and BAD in numbers:
            fault()
        return value

    results = timed.map_batches(
        lambda x: step("fn", x, x.tolist()),
        range(40),
        batch_size=8,
        preprocess=lambda n: step("preprocess", n, [n]),
        collate_fn=lambda rows: step("collate_fn", torch.tensor(rows), rows),
        postprocess=lambda n, row: step("postprocess", int(row), [n]),
        return_exceptions=True,
    )
    error = assert_only_bad_failed(results, kind)
    is_lost_in_cpu_worker = stage == "collate_fn" and issubclass(kind, GPUPoolError)
    where = f"in {'preprocess' if is_lost_in_cpu_worker else stage}, for item {BAD}: {BAD}"
    assert where in error.__notes__[-1] and where in str(error.__cause__)
    assert notices() == []


class Unloadable:
    def __reduce__(self):
        return throw, (ValueError("no"),)


@pytest.mark.parametrize("make", [threading.Lock, Unloadable])
@pytest.mark.parametrize("what", ["item", "item, with no CPU workers", "row", "output", "result"])
def test_a_value_that_cannot_travel_fails_alone(solo, what, make):
    def spoil(name, n):
        return make() if what.startswith(name) and n == BAD else str(n)

    stages = {
        "preprocess": lambda item: spoil("row", int(item)),
        "postprocess": lambda n, row: spoil("result", int(row)),
    }
    results = solo.map_batches(
        lambda rows: [spoil("output", int(row)) for row in rows],
        [spoil("item", n) for n in range(40)],
        batch_size=16,
        return_exceptions=True,
        **({} if "no CPU" in what else stages),
    )
    numbers = [int(result) if isinstance(result, str) else result for result in results]
    assert_only_bad_failed(numbers, TransferError | ValueError)


def test_an_error_comes_after_the_results_before_it_with_its_traceback(solo):
    def decode(n):
        return 1 // (n - BAD)

    results = solo.map_batches(identity, range(40), batch_size=8, preprocess=decode)
    assert len([next(results) for _ in range(BAD)]) == BAD
    with pytest.raises(ZeroDivisionError) as raised:
        next(results)
    assert "1 // (n - BAD)" in str(raised.value.__cause__)


def test_an_error_of_the_input_comes_after_all_that_it_gave(solo):
    results = solo.map_batches(torch.Tensor.tolist, (n + 0 // (n - BAD) for n in range(40)), batch_size=8)
    assert [next(results) for _ in range(BAD)] == list(range(BAD))
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_more_than_max_errors_end_the_call(solo):
    results = solo.map_batches(
        identity, ["1", "x", "2", "y", "3", "z"], preprocess=int, return_exceptions=True, max_errors=2
    )
    assert [isinstance(next(results), ValueError) for _ in range(5)] == [False, True, False, True, False]
    with pytest.raises(GPUPoolError, match=r"max_errors=2.*'z'"):
        next(results)


def test_a_batch_that_does_not_fit_is_halved_and_the_size_grows_back(new_pool, notices):
    def fn(x):
        if len(x) > 2 and x.min() < 16:
            raise torch.OutOfMemoryError
        return [len(x)] * len(x)

    sizes = list(new_pool(2).map_batches(fn, range(2000), batch_size=8))
    assert (sizes[:16], 4 in sizes, sizes[-50]) == ([2] * 16, True, 8)
    assert notices() == []


def test_task_timeout_is_for_each_item_and_not_for_its_piece(timed):
    results = timed.map_batches(torch.Tensor.tolist, range(6), preprocess=lambda n: time.sleep(0.25) or n)
    assert list(results) == list(range(6))


def test_the_pool_goes_on_after_a_function_that_cannot_be_loaded(solo):
    held = Unloadable()
    for stages in ({"fn": lambda x: held}, {"fn": identity, "preprocess": lambda n: held}):
        errors = list(solo.map_batches(items=range(3), return_exceptions=True, **stages))
        assert [type(error) for error in errors] == [TransferError] * 3
    assert list(solo.map_batches(torch.Tensor.tolist, [1], preprocess=int)) == [1]


def test_interrupt_ends_a_call_whose_work_is_all_in_cpu_workers(new_pool, gate):
    executor = new_pool()
    results = executor.map_batches(identity, range(4), preprocess=gate.hold)
    gate.wait_for()
    executor.interrupt()
    with pytest.raises(CancelledError):
        next(results)
    assert list(executor.map_batches(torch.Tensor.tolist, [1], preprocess=int, cpu_workers=1)) == [1]


def test_shutdown_finishes_what_has_been_read_and_says_that_the_rest_is_missing(new_pool):
    executor = new_pool()
    results = executor.map_batches(torch.Tensor.tolist, range(100), batch_size=4, preprocess=int)
    executor.shutdown()
    assert [next(results) for _ in range(4)] == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="inside the `with` block"):
        next(results)


def test_a_rank_that_is_out_of_service_is_left_out(new_pool, notices):
    from gpupool import current_worker

    executor = new_pool(2, initializer=lambda: 1 / current_worker().rank)
    assert list(executor.map_batches(torch.Tensor.tolist, range(20), batch_size=2)) == list(range(20))
    eventually(lambda: notices("out of service"))


@pytest.mark.not_on_ray("it kills this machine's processes")
def test_kills_of_any_worker_lose_nothing(new_pool):
    executor, rng = new_pool(2, retries=2), random.Random(0)
    results = executor.map_batches(
        lambda x: x[:, -1] * 2,
        range(600),
        batch_size=8,
        preprocess=lambda n: torch.full((4096,), n),
        postprocess=lambda n, row: (n, int(row), os.getpid()),
        cpu_workers=4,
    )
    for index, (n, doubled, cpu_worker) in enumerate(results):
        assert (n, doubled) == (index, 2 * index)
        if index % 100 == 50:
            victim = rng.choice([cpu_worker, *filter(None, [worker.pid for worker in executor.stats()])])
            if victim in {child.pid for child in psutil.Process().children(recursive=True)}:
                with contextlib.suppress(psutil.NoSuchProcess):  # an earlier victim's CPU worker
                    psutil.Process(victim).kill()
    assert index == 599


@pytest.mark.gpu
def test_a_row_that_poisons_the_cuda_context_fails_alone(solo):
    table = torch.arange(40)
    results = solo.map_batches(
        lambda x: table[x],
        range(40),
        batch_size=8,
        preprocess=lambda n: 99 if n == BAD else n,
        return_exceptions=True,
    )
    assert_only_bad_failed(results, WorkerCrashedError)


def test_a_piece_that_is_read_as_the_pool_ends_is_not_waited_for(new_pool, monkeypatch):
    executor = new_pool()
    check_open = executor._pool.check_open

    def check_and_lose_the_race():
        check_open()
        executor.shutdown()

    def items():
        monkeypatch.setattr(executor._pool, "check_open", check_and_lose_the_race)
        yield 1

    with pytest.raises(RuntimeError, match="inside the `with` block"):
        list(executor.map_batches(identity, items()))


@pytest.mark.parametrize("stage", ["fn", "collate_fn"])
def test_a_stage_that_only_works_on_one_row_gives_a_warning(pool, stage):
    def of_one(batch):
        (row,) = batch
        return [int(row)]

    options = {"fn": identity, stage: of_one}
    with pytest.warns(RuntimeWarning, match=f"{stage} fails for batches.*too many values") as caught:
        assert list(pool.map_batches(items=range(40), batch_size=4, **options)) == list(range(40))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_bad_items_give_no_warning(pool):
    results = pool.map_batches(
        lambda batch: [1 // (n % 4) for n in batch.tolist()], range(40), batch_size=4, return_exceptions=True
    )
    assert [isinstance(result, ZeroDivisionError) for result in results] == [True, False, False, False] * 10
