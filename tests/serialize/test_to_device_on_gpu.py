"""Where each tensor lands, and models that need more than their tensors moved."""

import collections
import dataclasses
import functools
import itertools
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from tests.support.tasks import LARGE, SMALL, train

pytestmark = pytest.mark.gpu

Pair = collections.namedtuple("Pair", "x y")
GLOBAL = torch.ones(2)


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


class Batch(collections.UserDict):
    """Like a tokenizer's output: no dict, and a `to` of its own."""

    def to(self, device):
        self.data = {key: value.to(device) for key, value in self.items()}
        return self


# How a tensor is wrapped, how a task finds it again, and where it must be.
ARGUMENTS = {
    "bare": (lambda x: x, lambda x: x, "cuda"),
    "nested": (lambda x: [({"key": x},)], lambda value: value[0][0]["key"], "cuda"),
    "namedtuple": (lambda x: Pair(x, 1), lambda pair: pair.x, "cuda"),
    "defaultdict": (lambda x: collections.defaultdict(list, key=[x]), lambda d: d["key"][0], "cuda"),
    "dataclass": (lambda x: [Record(x)], lambda records: records[0].x, "cuda"),
    "own to": (lambda x: Batch(ids=x), lambda batch: batch["ids"], "cuda"),
    "module": (lambda x: {"net": nn.ParameterList([x])}, lambda d: d["net"][0], "cuda"),
    "sparse": (lambda x: x.to_sparse(), lambda x: x.to_dense(), "cuda"),
    "dataset": (lambda x: torch.utils.data.TensorDataset(x), lambda data: data.tensors[0], "cpu"),
    "other object": (lambda x: [types.SimpleNamespace(xs=[x])], lambda items: items[0].xs[0], "cpu"),
    "closure as argument": (lambda x: lambda: x, lambda function: function(), "cpu"),
}


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize(("wrap", "find", "device"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_where_an_argument_lands(solo, wrap, find, device, size):
    def task(value):
        return find(value).device.type, find(value).sum().item()

    value = wrap(torch.ones(size))
    calls = [
        solo.submit(task, value),
        solo.submit(task, value=value),
        solo.submit(functools.partial(task, value)),
    ]
    maps = [*solo.map(task, [value] * 2, chunksize=2), *solo.map(task, itertools.repeat(value, 2))]
    assert [*(call.result() for call in calls), *maps] == [(device, size)] * 7
    assert find(value).device.type == "cpu"


def test_captured_tensors_and_arrays_stay_on_the_cpu(solo):
    enclosed, model = torch.ones(2), nn.Linear(1, 1)
    future = solo.submit(lambda a: (type(a), [x.is_cuda for x in (GLOBAL, enclosed, model.bias)]), np.ones(LARGE))
    assert future.result() == (np.ndarray, [False] * 3)


@pytest.mark.parametrize("order", [1, -1])
def test_a_tensor_reached_twice_is_on_the_device_if_either_route_says_so(solo, order):
    def task(*both):
        holder, x = both[::order]
        return holder.x is x, x.is_cuda

    x = torch.ones(2)
    assert solo.submit(task, *[types.SimpleNamespace(x=x), x][::order]).result() == (True, True)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_views_share_memory_on_the_device(solo, size):
    def task(whole, view):
        return whole.is_cuda, view.data_ptr() - whole.data_ptr()

    whole = torch.zeros(size)
    assert solo.submit(task, whole, whole[2:4]).result() == (True, 8)


def test_to_device_false_treats_arguments_as_captured(new_pool):
    executor = new_pool(devices=[0], to_device=False)
    future = executor.submit(lambda x, m: (x.is_cuda, m.bias.is_cuda, x.cuda() + 1), GLOBAL, nn.Linear(1, 1))
    *on_device, result = future.result()
    assert (on_device, result.device.type, result.tolist()) == ([False, False], "cpu", [2, 2])


MISPLACED = {
    "a mismatch": lambda x: x + GLOBAL,
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "lengths": lambda x: nn.utils.rnn.pack_padded_sequence(x.view(1, 2), x.long()),
    "random state": lambda x: torch.set_rng_state(x.byte()),
    "generator": lambda x: torch.multinomial(x, 1, generator=torch.Generator()),
    "pinning": lambda x: x.pin_memory(),
    "indices": lambda x: GLOBAL[x.long()],
    "another GPU": lambda x: x.to("cuda:1"),
    "set_device": lambda x: torch.cuda.set_device(1),
}


@pytest.mark.parametrize("task", MISPLACED.values(), ids=MISPLACED)
def test_an_error_about_devices_gets_the_note_on_placement(solo, task):
    error = solo.submit(task, torch.ones(2)).exception()
    assert 'to_device="all"' in "".join(getattr(error, "__notes__", [])), error
    assert solo.submit(torch.neg, torch.ones(1)).result() == -1


def test_optimizer_state_lands_beside_its_parameters(solo):
    def begin(model, inputs):
        return train(model, torch.optim.Adam(model.parameters()), inputs, 1)

    def resume(optimizer, model, inputs):
        state = optimizer.state[model.weight]
        landed = model.weight.is_cuda, model.weight.grad.is_cuda, state["exp_avg"].is_cuda
        train(model, optimizer, inputs, 1)
        return landed, state["step"].item()

    inputs = torch.rand(8, 4)
    model, optimizer = solo.submit(begin, nn.Linear(4, 2), inputs).result()
    assert solo.submit(resume, optimizer, model, inputs).result() == ((True, True, True), 2)


def test_an_lstm_runs_without_complaint_and_comes_back(solo):
    def task(lstm, x):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "RNN module weights")
            return lstm(x)[0], lstm

    lstm, x = nn.LSTM(3, 4, num_layers=2).double(), torch.rand(5, 2, 3, dtype=torch.float64)
    output, returned = solo.submit(task, lstm, x).result()
    torch.testing.assert_close(output, lstm(x)[0].detach())
    torch.testing.assert_close(returned(x)[0].detach(), output)


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(solo):
    lstm = nn.LSTM(3, 4).double()
    packed = pack_sequence([torch.rand(n, 3, dtype=torch.float64) for n in (2, 5, 3)], enforce_sorted=False)
    assert solo.submit(lambda p: (p.data.is_cuda, p.batch_sizes.is_cuda), packed).result() == (True, False)
    output, _ = solo.submit(lstm, packed).result()
    torch.testing.assert_close(pad_packed_sequence(output), pad_packed_sequence(lstm(packed)[0]))
