"""Hooks arrive, run, can be removed by their handles, and are not displaced by new ones."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


class OwnPickle(nn.Linear):
    def __getstate__(self):
        return dict(vars(self))


def train(model, optimizer):
    model(torch.ones(1, requires_grad=True)).backward()
    optimizer.step()
    model.load_state_dict(model.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())


MODULE_HOOKS = "forward forward_pre full_backward full_backward_pre state_dict_pre state_dict_post"
REGISTER = {
    **{
        f"module {kind}": lambda model, _, kind=kind: getattr(model, f"register_{kind}_hook")
        for kind in [*MODULE_HOOKS.split(), "load_state_dict_pre", "load_state_dict_post"]
    },
    **{
        f"optimizer {kind}": lambda _, optimizer, kind=kind: getattr(optimizer, f"register_{kind}_hook")
        for kind in ["step_pre", "step_post", "state_dict_pre", "state_dict_post", "load_state_dict_post"]
    },
    "tensor": lambda model, _: model.weight.register_hook,
    "accumulated": lambda model, _: model.weight.register_post_accumulate_grad_hook,
}


@pytest.mark.parametrize("kind", REGISTER)
def test_a_hook_runs_until_its_handle_removes_it(arrive, kind):
    def make():
        model, calls = nn.Linear(1, 1), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        handle = REGISTER[kind](model, optimizer)(lambda *_: calls.append("old"))
        return model, optimizer, calls, handle

    def use(value):
        model, optimizer, calls, handle = value
        REGISTER[kind](model, optimizer)(lambda *_: calls.append("new"))
        train(model, optimizer)
        handle.remove()
        train(model, optimizer)
        return calls

    assert arrive(make, use) == ["old", "new", "new"]


@pytest.mark.parametrize(
    "build",
    [nn.Identity, lambda: OwnPickle(1, 1), lambda: nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))],
    ids=["usual", "own pickle", "parametrized"],
)
def test_a_new_hook_does_not_take_an_old_ones_number(arrive, build):
    def make():
        RemovableHandle.next_id += 1000  # past any that the other process has given out
        model = build()
        model.number = model.register_forward_hook(lambda *_: torch.tensor(10)).id
        return model

    def use(model):
        while model.register_forward_hook(lambda *_: None).id < model.number:
            pass
        return model(torch.ones(1)).item()

    assert arrive(make, use) == 10


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_model_that_keeps_a_handle_goes_both_ways(solo, is_removed):
    model = nn.Identity()
    model.handle = model.register_forward_hook(lambda *_: 10)
    if is_removed:
        model.handle.remove()
    got = solo.submit(lambda model: model, model).result()
    assert got(1) == (1 if is_removed else 10)
    got.handle.remove()
    assert got(1) == 1


def test_the_hooks_of_a_frozen_parameter_run_once_it_is_thawed(solo):
    def task(weight):
        weight.requires_grad_().sum().backward()
        return weight.grad.item()

    weight = nn.Parameter(torch.ones(1))
    weight.register_hook(lambda grad: grad * 10)
    weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.add_(1) is None or None)
    assert solo.submit(task, weight.requires_grad_(False)).result() == 11


class Rebuilt(nn.Parameter):
    def __reduce_ex__(self, protocol):
        return Rebuilt, (self.data,)


def test_a_parameter_with_its_own_pickle_keeps_its_gradient_and_hooks(solo):
    weight = Rebuilt(torch.ones(1))
    weight.grad = torch.ones(1)
    weight.register_hook(lambda grad: grad * 10)
    assert solo.submit(lambda weight: weight.sum().backward() or weight.grad.item(), weight).result() == 11


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
def test_a_parameter_keeps_the_dtype_of_its_gradient(solo):
    weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    weight.grad_dtype = torch.float32
    weight.grad = torch.ones(1)
    assert solo.submit(lambda weight: weight.sum().backward() or weight.grad, weight).result().dtype == torch.float32


@pytest.mark.parametrize("with_kwargs", [False, True])
def test_a_model_that_holds_its_handle_can_be_copied(arrive, with_kwargs):
    def make():
        model = nn.Identity()
        model.handle = model.register_forward_hook(lambda *args: args[-1] * 10, with_kwargs=with_kwargs)
        return model

    def use(model):
        copied = copy.deepcopy(model)
        copied.handle.remove()
        return model(1), copied(1)

    assert arrive(make, use) == (10, 1)
