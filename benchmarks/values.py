"""The tensors inside what a task takes or gives: a tensor, or a dict, tuple or module of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

LEAVES = (torch.Tensor, np.ndarray)


def convert(value: Any, change: Callable[[Any], Any]) -> Any:
    """A value like this one, with `change` applied to each tensor or array. The original is left alone."""
    if isinstance(value, LEAVES):
        return change(value)
    if isinstance(value, dict):
        return {key: convert(item, change) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(convert(item, change) for item in value)
    if isinstance(value, nn.Module):
        # `deepcopy` takes several times as long, which would be charged to the contender.
        twin = object.__new__(type(value))
        parts = {name: convert(vars(value)[name], change) for name in ("_parameters", "_buffers", "_modules")}
        vars(twin).update(vars(value), **parts)
        for name, weight in twin._parameters.items():
            if type(weight) is torch.Tensor:
                twin._parameters[name] = nn.Parameter(weight, requires_grad=False)
        return twin
    return value


def leaves(value: Any) -> list[Any]:
    """In the order in which `convert` meets them."""
    if isinstance(value, LEAVES):
        return [value]
    if isinstance(value, nn.Module):
        value = (value._parameters, value._buffers, value._modules)
    if isinstance(value, dict):
        value = tuple(value.values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, tuple) else []


def size_of(value: Any) -> int:
    return sum(leaf.nbytes for leaf in leaves(value))


def rounds(inputs: list[Any], count: int) -> list[Any]:
    whole, rest = divmod(count, len(inputs))
    return inputs * whole + inputs[:rest]
