"""`share(obj, writable=True)`: memory that all can write."""

import numpy as np
import pytest
import torch
from torch import nn

from gpupool import WorkerCrashedError, current_worker, share
from tests.support.faults import die
from tests.support.tasks import LARGE, SMALL, identity, kept

pytestmark = [pytest.mark.also_portable, pytest.mark.also_windows]


@torch.no_grad()
def fill(target, value):
    target[...] = value


def test_two_workers_and_the_caller_have_one_embedding(pool, gates):
    original = nn.Embedding(2, 5)
    weights, model = original.weight.tolist(), share(original, writable=True)
    both_have_read, written = gates(), gates()

    def task(model):
        before = model.weight.tolist()
        both_have_read.meet(2)
        if current_worker().rank == 0:
            fill(model.weight[0, 0], 99)
            model.weight[0, 0].item()  # waits for the GPU
        written.meet(2)
        return before, model.weight[0, 0].item(), model.weight.device == current_worker().device

    assert pool.run_all(task, model) == [(weights, 99, True)] * 2
    assert (type(model), type(model.weight), model.weight[0, 0].item()) == (nn.Embedding, nn.Parameter, 99)
    assert original.weight.tolist() == weights


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(4, SMALL),
        lambda: torch.zeros(4, LARGE // 4, dtype=torch.bfloat16),
        lambda: torch.zeros(SMALL, 4, dtype=torch.int8).T,
        lambda: np.zeros((4, SMALL)),
    ],
    ids=["small", "large bfloat16", "transposed", "array"],
)
def test_a_map_fills_the_rows_that_it_is_given(pool, make):
    live = share(make(), writable=True)
    list(pool.map(fill, live[1:, ::2], [1, 2, 3]))
    assert live[:, -2:].tolist() == [[0, 0], [1, 0], [2, 0], [3, 0]]


def test_a_running_task_sees_the_callers_write(solo, gate):
    live = share(torch.zeros(1), writable=True)
    future = solo.submit(lambda x: (x.item(), gate.hold(), x.item()), live)
    gate.wait_for()
    live += 1
    gate.open()
    assert future.result() == (0, None, 1)


def test_it_is_live_as_a_global_and_in_a_maps_function_with_no_warning(pool, cell, notices):
    cell("def mark(i): marks[i] = i", marks=share(torch.zeros(6), writable=True))
    list(pool.map(cell.mark, range(6)))
    assert cell.marks.tolist() == list(range(6))
    live = share(torch.zeros(6), writable=True)
    list(pool.map(lambda i: fill(live[i], -i), range(6)))
    assert (-live).tolist() == list(range(6))
    assert not notices("deepcopy")


def test_it_stays_live_for_an_initializer_a_replacement_and_another_pool(new_pool, solo):
    live = share(torch.zeros(1), writable=True)
    executor = new_pool(initializer=lambda x: kept().update(x=x.add_(1)), initargs=[live])
    assert isinstance(executor.submit(die).exception(), WorkerCrashedError)
    assert executor.submit(lambda: kept()["x"].item()).result() == 2
    solo.submit(fill, live, 7).result()
    assert executor.submit(lambda: kept()["x"].item()).result() == live.item() == 7


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_result_or_a_snapshot_taken_from_it_is_not_live(solo, size):
    live = share(torch.ones(size), writable=True)
    result, snapshot = solo.submit(identity, live).result(), share(live)
    solo.submit(fill, live, 2).result()
    assert [x.unique().tolist() for x in (live, result, snapshot)] == [[2], [1], [1]]


def test_tied_weights_stay_tied_and_buffers_are_live(solo):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    model = share(model, writable=True)

    def task(model, batch):
        fill(model[0].weight, 3)
        model(batch)
        return model[0].weight is model[1].weight

    assert solo.submit(task, model, torch.rand(4, 2)).result() and model[0].weight is model[1].weight
    assert (model[1].weight.tolist(), model[2].num_batches_tracked.item()) == ([[3, 3]] * 2, 1)


def test_gradients_are_private(pool, gate):
    def task(weight):
        (weight * (current_worker().rank + 1)).sum().backward()
        weight.grad.tolist()  # waits for the GPU
        gate.meet(2)
        return weight.grad.tolist()

    original = nn.Parameter(torch.ones(2))
    original.grad = torch.zeros(2)
    weight = share(original, writable=True)
    assert pool.run_all(task, weight) == [[1, 1], [2, 2]]
    assert weight.grad is None or not weight.grad.any()


def test_an_optimizer_trains_it_whether_made_in_the_task_or_in_the_caller(solo):
    def step(model, optimizer=None):
        optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1)
        optimizer.zero_grad()
        model.weight.sum().backward()
        optimizer.step()

    model = share(nn.PReLU(init=5), writable=True)
    solo.submit(step, model).result()
    assert model.weight.item() == 4
    solo.submit(step, model, torch.optim.SGD(model.parameters(), lr=2)).result()
    assert model.weight.item() == 2


@pytest.mark.parametrize("make", [lambda: nn.PReLU().share_memory(), lambda: nn.PReLU().weight.share_memory_()])
def test_torchs_own_share_memory_is_copied_with_one_warning(new_pool, notices, make):
    def weight_of(value):
        return getattr(value, "weight", value)

    executor, value = new_pool(), make()
    for _ in range(3):
        executor.submit(lambda value: fill(weight_of(value), 99), value).result()
    assert weight_of(value).item() == 0.25
    assert len(notices("share(", "writable=True")) == 1


def test_a_data_loaders_batches_and_a_shared_module_get_no_such_warning(new_pool, notices):
    executor = new_pool()
    batches = list(torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1))
    assert all(batch.is_shared() for batch in batches)
    assert [total.item() for total in executor.map(torch.sum, batches)] == [1, 5]
    executor.submit(repr, share(nn.PReLU().share_memory(), writable=True)).result()
    assert not notices("writable=True")
