"""A call carries the caller's modes, and nothing that a task sets outlives it."""

import contextlib
import functools

import pytest
import torch

from tests.support.tasks import throw

pytestmark = pytest.mark.contract

# Each is a way to read a mode, a way to set it, and a value that is not torch's default.
MODES = {
    "grad": (lambda: torch.is_grad_enabled(), lambda on: torch.set_grad_enabled(on), False),
    "autocast": (
        lambda: torch.is_autocast_enabled("cpu"),
        lambda on: torch.set_autocast_enabled("cpu", on),
        True,
    ),
    "dtype": (lambda: torch.ones(1).dtype, lambda dtype: torch.set_default_dtype(dtype), torch.float64),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True),
}
modes = pytest.mark.parametrize(("read", "write", "unusual"), MODES.values(), ids=MODES)


@contextlib.contextmanager
def mode(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


@modes
def test_a_call_carries_the_mode_that_it_was_made_in(solo, read, write, unusual):
    with mode(read, write, unusual):
        inside = solo.submit(read)
        lazy = solo.map(lambda _: read(), range(4), buffersize=1)
    outside = solo.submit(read)
    assert [inside.result(), *lazy] == [unusual] * 5
    assert outside.result() == read() != unusual


@modes
def test_what_a_task_sets_ends_with_it(solo, read, write, unusual):
    def set_and_fail():
        write(unusual)
        throw(KeyError())

    assert list(solo.map(lambda _: (read(), write(unusual))[0], range(4))) == [read()] * 4
    assert isinstance(solo.submit(set_and_fail).exception(), KeyError)
    assert solo.submit(read).result() == read()


def test_what_the_initializer_sets_stays(new_pool):
    reads, writes, unusual = zip(*MODES.values(), strict=True)
    usual = [read() for read in reads]

    def write_all(values):
        for write, value in zip(writes, values, strict=True):
            write(value)

    executor = new_pool(initializer=functools.partial(write_all, unusual))
    for _ in range(2):
        assert executor.submit(lambda: tuple(read() for read in reads)).result() == unusual
        executor.submit(write_all, usual).result()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_built_where_the_caller_builds_none(solo, context):
    with context():
        results = solo.map(lambda x: (x * 2).requires_grad, [torch.ones(1, requires_grad=True)])
    assert list(results) == [False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_carries_its_dtype(solo, dtype):
    with torch.autocast("cpu", dtype=dtype):
        future = solo.submit(lambda: torch.ones(2, 2) @ torch.ones(2, 2))
    assert future.result().dtype == dtype


def test_autocast_does_not_remember_the_weights_of_an_earlier_task(solo):
    def task(_):
        output = torch.nn.functional.linear(torch.ones(1, 1), weight).item()
        weight.data += 1
        return output

    weight = torch.nn.Parameter(torch.ones(1, 1))
    with torch.autocast("cpu"):
        assert list(solo.map(task, range(3))) == [1, 2, 3]


def test_seeds_do_not_travel(solo):
    draws = set()
    for _ in range(2):
        torch.manual_seed(0)
        draws.add(tuple(solo.submit(torch.rand, 4).result().tolist()))
    assert len(draws | {tuple(torch.rand(4).tolist())}) == 3


def test_the_default_device_does_not_travel(solo):
    x = torch.arange(6).view(2, 3).T
    with torch.device("meta"):
        device, got = solo.submit(lambda x: (torch.ones(1).device.type, x), x).result()
    assert device == "cpu"
    assert torch.equal(got, x)
