"""What the parts share: their settings, their pools, and a task that stands in for a GPU's."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jobs import Shape
from timing import Trial
from values import convert, rounds

from gpupool import GPUPoolExecutor

Row = dict[str, Any]

STAMP = 16  # elements


@dataclass(frozen=True)
class Settings:
    device: str
    scale: str
    workers: list[int]
    stretch: float  # of the length of every timed pass
    runs: int  # of the linear part
    cases: list[str]  # likewise

    @property
    def quick(self) -> bool:
        return self.scale == "quick"

    def verdict(self, met: bool) -> bool | None:
        return None if self.quick else met


@contextlib.contextmanager
def pool(workers: int, device: str) -> Iterator[GPUPoolExecutor]:
    """With all its workers started, and all on one device. After an error it waits for none of them."""
    with GPUPoolExecutor(workers, devices=[0] if device == "cuda" else "cpu") as executor:
        try:
            executor.run_all(int)
            yield executor
        except BaseException:
            executor.kill_workers()
            raise


@functools.cache
def blank(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.ones(shape, dtype=dtype)


def stand_in(seconds: float, result: tuple[Shape, torch.dtype] | None, x: torch.Tensor) -> Any:
    """Waits, and computes nothing. It returns the end of its argument: alone, or in a tensor of the given kind."""
    if seconds:
        time.sleep(seconds)
    stamp = x.numpy().reshape(-1)[-STAMP:]
    if result is None:
        return stamp.tobytes()
    tensor = blank(*result)
    tensor.numpy().reshape(-1)[:STAMP] = stamp
    return tensor


def mapping(
    executor: Any, task: Callable[[Any], Any], inputs: list[Any], answers: list[Any], tolerance: float = 0.0
) -> Trial:
    return Trial(lambda count: executor.map(task, rounds(inputs, count)), answers, tolerance)


def stand_in_answers(result: tuple[Shape, torch.dtype] | None, inputs: list[torch.Tensor]) -> list[Any]:
    return [convert(stand_in(0, result, x), torch.clone) for x in inputs]
