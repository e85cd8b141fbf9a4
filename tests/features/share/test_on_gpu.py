"""What only a GPU shows of `share`. Its other tests also use one where there is one."""

from pathlib import Path

import pytest
import torch

from gpupool import GPUPoolError, current_worker, share
from tests.support.checks import assert_passes, checks_in
from tests.support.gates import eventually
from tests.support.tasks import LARGE, kept

pytestmark = pytest.mark.gpu

PROGRAM = Path(__file__).parent / "programs" / "sharing.py"

# 64 MiB of float32 takes far longer to cross the link than to overwrite.
HUGE = 2**24
# About 20 ms, in the clock cycles that `torch.cuda._sleep` counts.
A_WHILE = 40_000_000


@pytest.mark.parametrize("name", checks_in(PROGRAM))
def test_a_caller_with_cuda_tensors(name):
    assert_passes(PROGRAM, name)


@pytest.mark.parametrize("wrap", [lambda x: x, torch.nn.Embedding.from_pretrained], ids=["tensor", "module"])
def test_what_is_passed_whole_is_uploaded_once(solo, wrap):
    def address(value):
        weight = getattr(value, "weight", value)
        kept().setdefault("uploads", []).append(weight)  # so that a second upload cannot have the same address
        return weight.is_cuda, weight.data_ptr()

    shared = share(wrap(torch.ones(LARGE, 1)))
    results = [solo.submit(address, shared).result() for _ in range(3)]
    solo.submit(lambda: kept().pop("uploads").clear()).result()
    assert results == [(True, results[0][1])] * 3


def test_a_view_is_uploaded_alone_and_an_upload_ends_with_its_snapshot(solo):
    def allocated(_=None):
        return torch.cuda.memory_allocated()

    shared, before = share(torch.ones(HUGE)), solo.submit(allocated).result()
    assert solo.submit(allocated, shared[:LARGE]).result() - before < HUGE
    assert solo.submit(allocated, shared).result() - before > 3 * HUGE
    del shared
    eventually(lambda: solo.submit(allocated).result() - before < HUGE, "the upload to be freed", patience=3)


def test_slices_in_flight_do_not_mix(pool):
    data = torch.arange(HUGE, dtype=torch.int32)
    assert torch.equal(torch.cat(list(pool.map(torch.neg, share(data).split(HUGE // 9)))), -data)


def test_past_the_cap_on_locked_memory_a_snapshot_works_and_live_memory_is_never_a_copy(new_pool, monkeypatch):
    monkeypatch.setenv("GPUPOOL_MAX_LOCKED", str(2**22))
    executor, data = new_pool(devices=[0]), torch.arange(HUGE // 4, dtype=torch.int32)
    shared, live = share(data), share(data, writable=True)
    assert torch.equal(torch.cat(list(executor.map(torch.neg, shared.split(LARGE)))), -data)
    assert torch.equal(executor.submit(torch.neg, shared).result(), -data)
    error = executor.submit(lambda x: x.neg_().numel(), live).exception()
    assert isinstance(error, GPUPoolError) if error else torch.equal(live, -data)


def test_a_write_to_live_memory_has_landed_when_the_result_arrives(solo):
    def task(x):
        torch.cuda._sleep(A_WHILE)
        return x.add_(1).is_cuda

    live = share(torch.zeros(LARGE), writable=True)
    assert solo.submit(task, live).result() and live.unique().tolist() == [1]


def test_two_workers_train_one_sparse_embedding(pool):
    def step(model):
        model(torch.tensor([current_worker().rank], device="cuda")).sum().backward()
        with torch.no_grad():
            model.weight.add_(model.weight.grad, alpha=-1)

    model = share(torch.nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True), writable=True)
    pool.run_all(step, model)
    assert model.weight.tolist() == [[-1, -1], [-1, -1], [0, 0]]
