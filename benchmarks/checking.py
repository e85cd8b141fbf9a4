"""Comparing results with the right answers, in full or by an outline that is cheap enough to take while timing."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

SAMPLES = 16


class WrongResultError(Exception):
    pass


class Outline(NamedTuple):
    shape: tuple[int, ...]
    values: Any


def outline(result: Any) -> Any:
    """A few values from all over a result, keeping none of its memory."""
    if isinstance(result, torch.Tensor):
        step = result.numel() // SAMPLES | 1
        # Reading a result that is still on the GPU would wait for it.
        values = result.reshape(-1)[::step].clone() if result.is_cuda else result.numpy().flat[::step]
        return Outline(result.shape, values)
    if isinstance(result, dict):
        return {key: outline(result[key]) for key in list(result)[:: len(result) // SAMPLES | 1]}
    return result


def is_close(result: torch.Tensor, right: torch.Tensor, tolerance: float) -> bool:
    if (result.shape, result.dtype) != (right.shape, right.dtype):
        return False
    result = result.cpu()
    if torch.equal(result, right):
        return True
    return bool((result.float() - right.float()).abs().max() <= tolerance * right.float().abs().max())


def matches(result: Any, right: Any, tolerance: float) -> bool:
    if type(result) is not type(right):
        return False
    if isinstance(right, Outline):
        if result.shape != right.shape:
            return False
        if isinstance(result.values, np.ndarray) and result.values.tobytes() == right.values.tobytes():
            return True
        return is_close(torch.as_tensor(result.values), torch.as_tensor(right.values), tolerance)
    if isinstance(right, dict):
        return list(result) == list(right) and all(matches(result[key], right[key], tolerance) for key in right)
    return is_close(result, right, tolerance) if isinstance(right, torch.Tensor) else result == right


def check(results: Iterable[Any], count: int, answers: list[Any], tolerance: float) -> None:
    """That there are `count` results, and that they go round `answers`."""
    seen = 0
    for seen, result in enumerate(results, 1):
        if not matches(result, answers[(seen - 1) % len(answers)], tolerance):
            raise WrongResultError(f"task {seen - 1} gave a wrong result")
    if seen != count:
        raise WrongResultError(f"{count} tasks gave {seen} results")
