"""An optimizer trains on as it would have in a plain loop."""

import threading
import types
import warnings

import pytest
import torch
from torch import nn, optim

from gpupool._serialize import optimizers

KINDS = [kind for kind in vars(optim).values() if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]]


def train(model, optimizer, scheduler=None, steps=3):
    def closure():
        optimizer.zero_grad()
        loss = (model(torch.arange(4, device=model.weight.device)) - 1).pow(4).mean()
        loss.backward()
        return loss

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # as a scheduler gives, whose optimizer it does not recognise
        for _ in range(steps):
            optimizer.step(closure)
            if scheduler:
                scheduler.step()
    return model.weight.detach()


def new_model(sparse=False):
    return nn.Embedding.from_pretrained(torch.linspace(-1, 0.5, 12).view(4, 3), freeze=False, sparse=sparse)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_every_optimizer_goes_there_and_back(solo, kind, steps):
    def make():
        model = new_model(sparse=kind is optim.SparseAdam)
        optimizer = kind(model.parameters(), lr=0.1, **({"max_iter": 2} if kind is optim.LBFGS else {}))
        value = model, optimizer, optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        train(*value, steps)
        return value

    returned = solo.submit(lambda value: (train(*value), value)[1], make()).result()
    tolerance = 0.02 if kind.__name__ == "Muon" else 1e-4  # it computes in bfloat16, which differs on a GPU
    torch.testing.assert_close(train(*returned), train(*make(), 6), atol=tolerance, rtol=0)


class Lookahead(optim.Optimizer):
    """A wrapper with tensors of its own, which never calls `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.count = inner, 0
        self.defaults, self.state, self.param_groups = inner.defaults, inner.state, inner.param_groups
        self.slow = [weight.detach().clone() for weight in self.param_groups[0]["params"]]
        self.__setstate__({})

    def step(self, closure):
        self.inner.step(closure)
        self.count += 1
        for slow, weight in zip(self.slow, self.param_groups[0]["params"], strict=True):
            weight.data.copy_(slow.lerp_(weight.data, 1 / self.count))


def lookahead():
    model = new_model()
    value = model, Lookahead(optim.Adam(model.parameters(), lr=0.1))
    train(*value)
    return value


def test_a_wrapper_keeps_its_attributes(arrive):
    torch.testing.assert_close(arrive(lookahead, lambda value: train(*value)), train(*lookahead()))


@pytest.mark.gpu
def test_a_wrappers_own_tensors_go_to_the_gpu(solo):
    torch.testing.assert_close(solo.submit(train, *lookahead()).result(), train(*lookahead()))


def test_a_scripts_subclass_with_a_scheduler(arrive):
    class Doubled(optim.SGD):
        def step(self, closure):
            for _ in range(self.times):
                super().step(closure)

    def make():
        model = new_model()
        optimizer = Doubled(model.parameters(), lr=0.1)
        optimizer.times = 2
        return model, optimizer, optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch))

    torch.testing.assert_close(arrive(make, lambda value: train(*value)), train(*make()))


def test_a_patched_step_stays_under_the_schedulers_own(arrive):
    def make():
        optimizer = optim.SGD(new_model().parameters(), lr=0.1)
        optimizer.step = types.MethodType(lambda self: "patched", optimizer)
        return optim.lr_scheduler.StepLR(optimizer, 1)

    assert arrive(make, lambda scheduler: scheduler.optimizer.step()) == "patched"


def test_an_attribute_that_cannot_travel_is_named_and_left(solo, notices):
    optimizer = optim.SGD(new_model().parameters(), lr=0.1)
    optimizer.lock, optimizer.cycle = threading.Lock(), [optimizer]
    task = solo.submit(lambda one: (hasattr(one, "lock"), one.cycle[0] is one), optimizer)
    assert task.result() == (False, True)
    assert len(notices("'lock'", "SGD")) == len(notices()) == 1


def test_what_a_class_leaves_out_of_its_own_pickle_stays_out(solo):
    class Choosy(optim.SGD):
        def __getstate__(self):
            return {**super().__getstate__(), "kept": self.kept}

    optimizer = Choosy(new_model().parameters(), lr=0.1)
    optimizer.kept = optimizer.cache = 1
    assert solo.submit(lambda one: (one.kept, hasattr(one, "cache")), optimizer).result() == (1, False)


def test_nested_state_and_copies_of_weights_follow_the_parameters():
    weight = nn.Parameter(torch.ones(2, device="meta"))
    optimizer = optim.SGD([weight], lr=0.1)
    average = torch.ones(2)
    optimizer.state[weight].update(step=torch.tensor(1.0), nested={"pair": (average, 1)})
    optimizer.averages, optimizer.random_state = [average], torch.get_rng_state()
    optimizers.follow_move([optimizer])
    state = optimizer.state[weight]
    assert state["nested"]["pair"][0] is optimizer.averages[0]
    assert (optimizer.averages[0].is_meta, state["step"].is_cpu, optimizer.random_state.is_cpu) == (True, True, True)
