"""Raise a matrix to four powers on two workers, in each of the three ways that people write it."""

from collections.abc import Iterable
from itertools import repeat

import torch

from gpupool import GPUPoolExecutor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

X = torch.tensor([[1, 3, 2, 3], [2, 3, 5, 6], [1, 2, 3, 4]], dtype=torch.float64)
X_ON_DEVICE = X.to(DEVICE)


def power(j: int) -> torch.Tensor:
    # A CPU global stays on the CPU. A worker sees only its own GPU, so "cuda" is always the right one.
    return X.to(DEVICE) ** j


def power_on_device(j: int) -> torch.Tensor:
    # A CUDA global arrives on the worker's GPU, whichever GPU it was on.
    return X_ON_DEVICE**j


def power_of(x: torch.Tensor, j: int) -> torch.Tensor:
    # An argument arrives on the worker's device.
    return x**j


def check(form: str, results: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    powers = list(results)
    torch.testing.assert_close(powers, [X**j for j in range(4)])
    print(f"X as {form}: right")
    return powers


with GPUPoolExecutor(max_workers=2) as ex:
    powers = check("a global that the task moves", ex.map(power, range(4)))
    check(f"a global already on {DEVICE}", ex.map(power_on_device, range(4)))
    check("an argument", ex.map(power_of, repeat(X), range(4)))

for j, result in enumerate(powers):
    print(f"X ** {j} =\n{result}")
