"""Callables that compute different things have different digests, and linked data takes linear time."""

import functools
import types

import pytest
import torch

from gpupool._code.fingerprint import digest


def scale(x, k):
    return x * k


class Scale(torch.nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, x):
        return x * self.k


def with_attribute(k):
    def function():
        return function.k

    function.k = k
    return function


MAKERS = {
    "wrapped partial": lambda k: functools.update_wrapper(functools.partial(scale, k=k), scale),
    "vmap": lambda k: torch.vmap(torch.sum, in_dims=k),
    "grad mode": lambda k: [torch.no_grad, torch.enable_grad][k]()(scale),
    "attribute": with_attribute,
    "scripted": lambda k: torch.jit.script(Scale(k + 2.0)),
    "flag": lambda k: torch.ones(1, requires_grad=bool(k)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_what_differs_inside_differs_in_its_digest(make):
    first, second = make(0), make(1)
    assert digest(first) == digest(first) != digest(second)


def test_a_grid_of_linked_nodes_is_walked_once():
    def grid(last):
        nodes = {(x, y): types.SimpleNamespace(value=0) for x in range(6) for y in range(6)}
        for (x, y), node in nodes.items():
            node.near = [nodes[at] for at in [(x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)] if at in nodes]
        nodes[5, 5].value = last
        return nodes[0, 0]

    assert digest(grid(1)) == digest(grid(1)) != digest(grid(2))
