"""Each size has a route of its own. All of them keep values and order, in any mixture."""

import os
import random
import types

import pytest
import torch

from gpupool import current_worker, share
from tests.support.tasks import identity

pytestmark = pytest.mark.contract

# Counts of float32 elements: in the message, in a block, copied by other threads, beside a task, and copied out.
SIZES = [8, 20_000, 150_000, 600_000, 2_200_000]


def mixed(count):
    choose = random.Random(count).choice
    forms = [identity, lambda x: x.view(2, -1).T, lambda x: x.view(1, 2, 2, -1).permute(0, 3, 1, 2), share]
    return [choose(forms)(torch.arange(choose(SIZES), dtype=torch.float32) + index) for index in range(count)]


@pytest.mark.smoke
@pytest.mark.parametrize("chunksize", [1, 3])
def test_a_mixture_of_sizes_and_layouts(pool, chunksize):
    inputs = mixed(60)
    results = list(pool.map(torch.neg, inputs, chunksize=chunksize))
    assert all(torch.equal(got, -x) and got.stride() == x.stride() for got, x in zip(results, inputs, strict=True))


@pytest.mark.smoke
def test_a_small_task_does_not_pass_a_large_one_that_is_being_copied(solo):
    def count(x, seen=[]):  # noqa: B006 - a map's function lasts in its worker
        seen.append(None)
        return len(seen), x.flatten()[0].item()

    assert list(solo.map(count, mixed(40))) == [(index + 1, index) for index in range(40)]


def test_kept_results_past_the_first_few_are_private_memory(solo):
    results = []
    for index in range(8):
        results.append(solo.submit(lambda n: torch.full((12 << 20,), n, dtype=torch.int32), index).result())
    assert [(got.min().item(), got.max().item()) for got in results] == [(index, index) for index in range(8)]
    assert [got.untyped_storage().resizable() for got in results] == [False] * 3 + [True] * 5


def test_a_kept_result_stays_in_its_block_if_there_is_no_memory_to_copy_it(solo, monkeypatch):
    def make(n):
        return solo.submit(lambda: torch.full((12 << 20,), n, dtype=torch.int32)).result()

    results = [make(n) for n in range(3)]
    monkeypatch.setattr("gpupool._pool.results.machine", types.SimpleNamespace(free_memory=lambda: 1 << 20))
    assert [got[-1].item() for got in (*results, make(3))] == [0, 1, 2, 3]


def test_what_an_item_shares_outlasts_the_large_results_behind_it_in_its_chunk(solo):
    def task(n):
        print(end="\n" * bool(n))
        return torch.full((1 << 20,), float(n), device=current_worker().device) if n else share(torch.zeros(5))

    assert [got[0].item() for got in solo.map(task, range(4), chunksize=4)] == [0, 1, 2, 3]


def test_a_result_with_no_storage_fails_alone(solo):
    def leak():
        kept = []
        torch.func.vmap(lambda x: kept.append(x) or x)(torch.ones(2, 1 << 20))
        return kept[0]

    pid = solo.submit(os.getpid).result()
    error = solo.submit(leak).exception()
    assert "storage" in str(error) and solo.submit(os.getpid).result() == pid
