"""Models and their inputs meet on the worker's device, and results come home to the CPU."""

import functools
import itertools

import pytest
import torch
from torch import nn

from gpupool import current_worker
from tests.support.tasks import train

pytestmark = pytest.mark.contract

CALLS = {
    "the function": lambda model: [model],
    "owner of the method": lambda model: [model.forward],
    "partial": lambda model: [functools.partial(lambda m, x: m(x), model)],
    "partial keyword": lambda model: [functools.partial(lambda x, m: m(x), m=model)],
    "repeat": lambda model: [lambda m, x: m(x), itertools.repeat(model)],
    "captured": lambda model: [lambda x: model(x.cpu())],
}


@pytest.mark.parametrize("route", CALLS)
def test_mapping_a_model_equals_a_plain_loop(pool, route):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval()
    batches = [torch.rand(5, 4) for _ in range(6)]
    weight, address = model[0].weight, model[0].weight.data_ptr()
    with torch.no_grad():
        torch.testing.assert_close(list(pool.map(*CALLS[route](model), batches)), list(map(model, batches)))
    assert model[0].weight is weight
    assert (weight.data_ptr(), weight.is_shared()) == (address, False)


def test_a_tensor_both_captured_and_passed_is_one_tensor_on_the_device(pool):
    x = torch.ones(3)
    future = pool.submit(lambda passed: (passed is x, x.device.type == current_worker().device.type), x)
    assert future.result() == (True, True)


def test_an_optimizer_and_its_state_follow_their_model(solo):
    def begin(model, inputs, steps):
        return train(model, torch.optim.Adam(model.parameters(), lr=0.1), inputs, steps)

    start, inputs = nn.Linear(4, 2), torch.rand(8, 4)
    expected, _ = solo.submit(begin, start, inputs, 3).result()
    model, optimizer = solo.submit(begin, start, inputs, 1).result()
    resumed, optimizer = solo.submit(train, model, optimizer, inputs, 2).result()
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict())
    assert not torch.equal(resumed.weight, model.weight)
    state = optimizer.state[resumed.weight]
    assert (state["step"].item(), state["exp_avg"].device.type) == (3, "cpu")


def test_tensors_anywhere_in_a_result_or_an_exception_are_on_the_cpu_and_detached(pool):
    def task(x, fail):
        holder = ValueError(x * 2)
        holder.extra = {"loss": x * 2}
        if fail:
            raise holder
        return holder

    x = torch.ones(2, requires_grad=True)
    for holder in (pool.submit(task, x, False).result(), pool.submit(task, x, True).exception()):
        for tensor in (holder.args[0], holder.extra["loss"]):
            assert (tensor.device.type, tensor.requires_grad, tensor.tolist()) == ("cpu", False, [2, 2])
