"""Running out of memory, `split_on_oom`, and machines with little to spare."""

import mmap
import os
import weakref
from pathlib import Path

import psutil
import pytest
import torch

from gpupool import split_on_oom
from tests.support.forms import FORKED
from tests.support.tasks import identity, kept

# `mmap` has this flag only from Python 3.13.
MAP_NORESERVE = 0x4000


def fits(rows, limit):
    """Fail as a device does that has room for `limit` rows, and keep a list of the sizes tried."""
    kept().setdefault("tried", []).append(len(rows))
    if len(rows) > limit:
        raise torch.OutOfMemoryError("full")
    return rows


def tried():
    return kept().pop("tried")


@split_on_oom
def doubled(rows):
    return fits(rows, 5) * 2


def test_out_of_memory_frees_the_tasks_memory_and_keeps_the_worker(solo):
    def task(argument):
        scratch = torch.ones(10)
        kept().update(model="loaded", watched=[weakref.ref(argument), weakref.ref(scratch)])
        raise torch.OutOfMemoryError("full")

    error = solo.submit(task, torch.ones(10)).exception()
    assert type(error) is torch.OutOfMemoryError
    after = solo.submit(lambda: (kept().pop("model"), [ref() for ref in kept().pop("watched")]))
    assert after.result() == ("loaded", [None, None])


def test_split_on_oom_halves_joins_and_remembers(solo):
    batch = torch.arange(32).view(16, 2)
    sizes = []
    for _ in range(2):
        assert torch.equal(solo.submit(doubled, batch).result(), batch * 2)
        sizes.append(solo.submit(tried).result())
    assert sizes == [[16, 8, 4, 4, 4, 4], [4, 4, 4, 4]]
    assert doubled.__name__ == "doubled"


@pytest.mark.parametrize(
    "shape",
    [lambda x: x, lambda x: (x, x[:, 0]), lambda x: {"all": x, "first": x[:, 0]}],
    ids=["tensor", "tuple", "dict"],
)
def test_split_on_oom_joins_every_output_of_a_local_function(solo, shape):
    @split_on_oom
    def task(rows, more_rows, scale):
        return shape((fits(rows, 3) + more_rows) * scale)

    batches = [torch.rand(rows, 2) for rows in (13, 1, 7)]
    results = list(solo.map(task, batches, batches, [10] * 3))
    torch.testing.assert_close(results, [shape(batch * 20) for batch in batches])
    assert solo.submit(tried).result()[0] == 13


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: fits(rows, 0),
        lambda rows: fits(rows, 4).mean(),
        lambda rows: fits(rows, 4).sum(dim=0),
        lambda rows: (fits(rows, 4), rows.mean().item()),
    ],
    ids=["one row is too much", "a scalar", "reduced over rows", "one output of two"],
)
def test_split_on_oom_raises_again_where_splitting_cannot_be_right(solo, function):
    error = solo.submit(split_on_oom(function), torch.rand(8, 3)).exception()
    assert type(error) is torch.OutOfMemoryError
    assert solo.submit(tried).result()[:2] == [8, 4]


def test_split_on_oom_lets_other_errors_through_at_once(solo):
    error = solo.submit(split_on_oom(lambda rows: fits(rows, 8) @ rows), torch.rand(8, 3)).exception()
    assert (type(error), solo.submit(tried).result()) == (RuntimeError, [8])


@pytest.mark.skipif(not FORKED, reason="only Linux's own form has memfds")
def test_a_tensor_larger_than_any_block_so_far_needs_no_room_in_dev_shm(new_pool):
    def in_dev_shm():
        return {line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm" in line}

    before, executor = in_dev_shm(), new_pool()
    for megabytes in (1, 80):
        x = torch.arange(megabytes * 2**17)
        got, used = executor.submit(lambda x: (x + 1, in_dev_shm()), x).result()
        assert torch.equal(got, x + 1)
        assert used | (in_dev_shm() - before) == set()


@pytest.mark.parametrize("place", ["argument", "result"])
def test_a_request_past_the_machines_memory_is_a_clear_error(new_pool, place):
    size = 4 * (psutil.virtual_memory().total + psutil.swap_memory().total)

    def untouched():
        return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), dtype=torch.uint8)

    executor = new_pool()
    pid = executor.submit(os.getpid).result()
    future = executor.submit(identity, untouched()) if place == "argument" else executor.submit(untouched)
    with pytest.raises(MemoryError, match="memory"):
        future.result()
    assert executor.submit(os.getpid).result() == pid
