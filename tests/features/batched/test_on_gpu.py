"""Batches on a real device."""

from pathlib import Path

import numpy as np
import pytest
import torch

from gpupool import WorkerCrashedError
from tests.support.checks import assert_passes, checks_in
from tests.support.faults import fail_at_first
from tests.support.predictors import ask, outcomes
from tests.support.tasks import LARGE, SMALL

pytestmark = pytest.mark.gpu

AGENTS = Path(__file__).parent / "programs" / "agents.py"


def test_tensors_and_numbers_are_stacked_on_the_gpu_and_arrays_stay_arrays(solo, serve):
    def policy(small, large, nested, array):
        return [([part.is_cuda for part in (small, large, *nested["numbers"])], type(array))] * 2

    predict = serve(solo, policy, exactly=2)
    request = torch.ones(SMALL), torch.ones(LARGE), {"numbers": (1, 0.5)}, np.ones(SMALL)
    assert outcomes([predict.submit(*request) for _ in range(2)]) == [([True] * 4, np.ndarray)] * 2


def test_a_module_runs_on_the_gpu_and_the_callers_stays_on_the_cpu(solo, serve):
    model, rows = torch.nn.Linear(3, 2), torch.rand(4, 3)
    answers = ask(serve(solo, model, exactly=4), rows)
    torch.testing.assert_close(torch.stack(answers), model(rows).detach())


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_answers_wait_for_their_kernels(solo, serve, size):
    def slow_policy(batch):
        torch.cuda._sleep(20_000_000)
        return batch + 1

    answers = ask(serve(solo, slow_policy, max_batch_size=2), [torch.full((size,), k) for k in range(8)])
    assert [(answer.is_cuda, answer.unique().tolist()) for answer in answers] == [(False, [k + 1]) for k in range(8)]


def test_a_batch_too_large_for_the_gpu_is_halved(solo, serve):
    def greedy_policy(batch):
        torch.empty(2**42 if len(batch) > 2 else 1, dtype=torch.uint8, device="cuda")
        return -batch

    assert ask(serve(solo, greedy_policy, exactly=4), range(4)) == [0, -1, -2, -3]


@pytest.mark.parametrize("answer", [lambda rows: rows, lambda rows: [0]], ids=["read back", "never read"])
def test_a_cuda_fault_fails_its_call_and_later_calls_work(solo, serve, answer):
    predict = serve(solo, lambda indices: answer(torch.zeros(2, device="cuda")[indices]))
    [error] = ask(predict, [5])
    assert isinstance(error, WorkerCrashedError), repr(error)
    assert ask(predict, [1]) == [0]
    assert solo.submit(torch.neg, torch.ones(1)).result().item() == -1


def test_a_cuda_fault_is_retried(new_pool, serve, gate):
    def policy(batch):
        fail_at_first(gate, 1, lambda: torch.zeros(1, device="cuda")[batch])
        return -batch

    assert ask(serve(new_pool(devices=[0], retries=1), policy), [5]) == [-5]
    assert len(set(gate.arrivals())) == 2


@pytest.mark.parametrize("name", checks_in(AGENTS))
def test_clients_never_initialise_cuda(name):
    assert_passes(AGENTS, name)
