"""A `per_worker` load is no running time."""

import concurrent.futures as cf
import time

import pytest

from gpupool import GPUPoolExecutor, TaskTimeoutError, per_worker
from tests.support.forms import SLOWNESS

LIMIT = 0.4 * SLOWNESS


@pytest.fixture(scope="module")
def timed():
    with GPUPoolExecutor(1, devices="cpu", task_timeout=LIMIT) as executor:
        yield executor


@pytest.fixture
def load(request):
    """Returns its argument, after longer than the limit."""
    name = request.node.name

    @per_worker
    def load(value=7):
        time.sleep(1.5 * LIMIT)
        return name and value

    return load


@pytest.mark.contract
def test_in_a_map(timed, load):
    assert list(timed.map(lambda n: n + load(), range(3))) == [7, 8, 9]


def test_in_a_stream(timed, load):
    assert list(timed.stream(lambda: (n + load() for n in range(3)))) == [7, 8, 9]


def test_in_a_batched_function(timed, load):
    assert timed.batched(lambda batch: batch + load())(1) == 8


def test_in_every_stage_of_map_batches(timed, load):
    stages = {"preprocess": lambda n: n + load(10), "postprocess": lambda n, row: int(row) + load(100)}
    assert list(timed.map_batches(lambda batch: batch + load(), range(3), cpu_workers=1, **stages)) == [117, 118, 119]


def test_loads_that_nest_and_overlap(timed, load, gates):
    began, first_ended = gates(), gates()

    @per_worker
    def first():
        began.wait_for()

    @per_worker
    def second():
        began.arrive()
        first_ended.wait_for()
        time.sleep(1.5 * LIMIT)
        return load()

    def task():
        with cf.ThreadPoolExecutor() as threads:
            threads.submit(lambda: (first(), first_ended.arrive()))
            return threads.submit(second).result()

    assert timed.submit(task).result() == 7


@pytest.mark.also_ray
@pytest.mark.parametrize("fails", [False, True])
def test_the_clock_runs_again_after_it(timed, gate, fails):
    @per_worker
    def load():
        time.sleep(1.5 * LIMIT)
        return 1 / (not fails)

    def task():
        try:
            load()
        finally:
            gate.hold()

    assert isinstance(timed.submit(task).exception(), TaskTimeoutError)
    assert gate.arrivals() and not gate.was_given_up_on()
