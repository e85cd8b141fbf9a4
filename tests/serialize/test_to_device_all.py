"""Wrapped models, pipelines, and `to_device="all"`. Without a GPU, the payload's marks show what would move."""

import functools
import types

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from gpupool import GPUPoolExecutor, current_worker, split_on_oom
from gpupool._code.caller.placement import pickle_placed
from gpupool._serialize import decode
from tests.support.tasks import train


@pytest.fixture(scope="module")
def everything():
    with GPUPoolExecutor(1, to_device="all") as executor:
        yield executor


def moves(tensor, function, to_device, *args):
    return id(tensor) in pickle_placed((function, args), "it", to_device, function, args).moving


def is_on_device(tensor):
    return tensor.device.type == current_worker().device.type


def decorated(model):
    @functools.wraps(model, updated=())
    def wrapper(x):
        return model(x)

    return wrapper


WRAPPERS = {
    "split_on_oom": split_on_oom,
    "no_grad": torch.no_grad(),
    "autocast": torch.autocast("cpu", enabled=False),
    "a user's": decorated,
    "two, around a method": lambda model: split_on_oom(torch.inference_mode()(model.forward)),
    "in a partial": lambda model: functools.partial(torch.no_grad()(model)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_model_moves_like_the_model(solo, wrap):
    model, x = nn.Linear(3, 2), torch.rand(4, 3)
    assert moves(model.weight, wrap(model), True)
    assert moves(model.weight, print, True, [wrap(model)])
    assert not moves(model.weight, wrap(model), False)
    torch.testing.assert_close(next(solo.map(wrap(model), [x])), model(x))
    torch.testing.assert_close(solo.submit(lambda call, x: call(x), wrap(model), x).result(), model(x))


class Slotted:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held

    def __call__(self):
        return self.held


def as_class_attribute(tensor):
    class Holder:
        held = tensor

    return lambda: Holder.held


def inside_a_module(tensor):
    module = nn.Identity()
    module.extra = types.SimpleNamespace(held=tensor)
    return lambda: module.extra.held


ROUTES = {
    "closure": lambda x: lambda: x,
    "default": lambda x: lambda held=x: held,
    "callable object": Slotted,
    "method": lambda x: Slotted(x).__call__,
    "deep": lambda x: functools.partial(
        lambda holder: holder[0].inner["key"], [types.SimpleNamespace(inner={"key": x})]
    ),
    "inside a module": inside_a_module,
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_all_moves_whatever_the_call_reaches(everything, route):
    x = torch.ones(2)
    function = route(x)
    assert (moves(x, function, "all"), moves(x, function, True)) == (True, False)
    assert everything.submit(lambda: is_on_device(function())).result()
    assert all(everything.map(lambda _: is_on_device(function()), range(2)))


def test_all_moves_globals_and_class_attributes(everything, cell):
    cell("def task(x): return model(x + shift), on(model.weight), on(shift), on(held())", on=is_on_device)
    cell("", model=nn.Linear(2, 2), shift=torch.ones(2), held=as_class_attribute(torch.ones(1)))
    x = torch.rand(2)
    for result, *placed in (everything.submit(cell.task, x).result(), *everything.map(cell.task, [x])):
        assert placed == [True] * 3
        torch.testing.assert_close(result, cell.model(x + 1))


def test_all_leaves_what_must_stay_on_the_cpu(everything):
    data, weights = torch.arange(4.0), torch.ones(4, dtype=torch.double)
    loader = DataLoader(TensorDataset(data), sampler=WeightedRandomSampler(weights, 4, replacement=False))
    generator, packed = torch.Generator().manual_seed(1), pack_sequence([torch.ones(2, 1)])

    def task():
        on_cpu = loader.dataset.tensors[0].is_cpu, packed.batch_sizes.is_cpu, is_on_device(packed.data)
        return on_cpu, sorted(x.item() for (x,) in loader), torch.rand(1, generator=generator.manual_seed(1))

    assert not any(moves(x, task, "all") for x in (data, weights, packed.batch_sizes))
    assert everything.submit(task).result() == ((True,) * 3, [0, 1, 2, 3], torch.rand(1, generator=generator))


def test_all_trains_a_global_model_with_its_global_optimizer(everything, cell):
    model, x = nn.Linear(4, 2), torch.rand(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    train(model, optimizer, x, 1)
    cell("def task(x): return train(model, optimizer, x, 2)[0]", train=train, model=model, optimizer=optimizer)
    trained = everything.submit(cell.task, x).result()
    torch.testing.assert_close(trained.weight, cell.task(x).weight)


class Embedder:
    def __init__(self):
        self.model, self.device = nn.Identity(), "cpu"


@pytest.mark.parametrize(("to_device", "expected"), [("all", "meta"), (True, "cpu")])
def test_under_all_the_holder_of_a_model_says_where_that_has_gone(to_device, expected):
    holder, settings = Embedder(), types.SimpleNamespace(device="cpu")
    pickled = pickle_placed((holder, settings), "it", to_device, None, (holder, settings))
    arrived = decode.load(decode.Payload(pickled.encoding, pickled.data), [], torch.device("meta"))
    assert [one.device for one in (*arrived, holder)] == [expected, "cpu", "cpu"]


class Immutable:
    """Its `to` returns another object."""

    def __init__(self, tensor, moved_to=None):
        self.tensor, self.moved_to = tensor, moved_to

    def to(self, device):
        return Immutable(self.tensor.to(device), device)


def test_all_puts_what_a_to_returns_in_its_objects_place(everything):
    held = Immutable(torch.ones(1))
    holder = types.SimpleNamespace(held=held)
    assert everything.submit(lambda: holder.held is held and held.moved_to == current_worker().device).result()


@pytest.fixture(scope="module")
def classifier():
    transformers = pytest.importorskip("transformers")
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad"])}
    config = transformers.BertConfig(
        vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    model = transformers.BertForSequenceClassification(config).eval()
    tokenizer = transformers.BertTokenizer(vocab=vocabulary)
    return transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")


def test_a_pipeline_runs_on_the_workers_device_and_comes_back_on_the_cpu(solo, classifier, monkeypatch):
    (expected,) = classifier("good bad")
    assert moves(classifier.model.classifier.weight, classifier, True)
    monkeypatch.setattr(classifier, "device", torch.device("cuda:1"))  # as if it had been made there

    def task(pipeline):
        return pipeline.device == current_worker().device, pipeline("good bad"), pipeline

    is_placed, as_argument, returned = solo.submit(task, classifier).result()
    assert (is_placed, returned.device.type) == (True, "cpu")
    for (got,) in (as_argument, *solo.map(classifier, ["good bad"]), returned("good bad")):
        assert got == {"label": expected["label"], "score": pytest.approx(expected["score"], abs=1e-5)}
