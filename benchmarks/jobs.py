"""The five jobs: what a task computes, its inputs, and the right answers."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from resnet import resnet50
from torch.nn import functional

Shape = tuple[int, ...]


def echo(number: int) -> int:
    return number


def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@functools.cache
def load_model(device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    return resnet50().to(device=device, dtype=dtype, memory_format=torch.channels_last)


def classify(images: torch.Tensor) -> torch.Tensor:
    dtype = torch.bfloat16 if images.is_cuda else torch.float32
    x = images.to(dtype=dtype, memory_format=torch.channels_last).div_(255)
    return load_model(images.device, dtype)(x).float()


@functools.cache
def load_kernel(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    row = torch.tensor([1.0, 4.0, 6.0, 4.0, 1.0]) / 16
    return torch.outer(row, row).repeat(3, 1, 1, 1).to(device, dtype)


def blur(frames: torch.Tensor) -> torch.Tensor:
    dtype = torch.float16 if frames.is_cuda else torch.float32
    blurred = functional.conv2d(frames.to(dtype), load_kernel(frames.device, dtype), padding=2, groups=3)
    return blurred.clamp_(0, 255).to(torch.uint8)


def wake(device: str) -> None:
    """Make the context and load the libraries, which every contender can do at the same time."""
    x = torch.ones(8, 8, 8, 8, device=device, dtype=torch.bfloat16 if device == "cuda" else torch.float32)
    (functional.conv2d(x, x, padding=4) @ x.new_ones(9, 9)).sum().item()


def random_floats(shape: Shape, device: str) -> torch.Tensor:
    return torch.randn(shape, device=device)


def random_images(shape: Shape, device: str) -> torch.Tensor:
    """Noise with a brightness for each channel of each image, since to a network all plain noise is alike."""
    noise = torch.randint(256, shape, dtype=torch.uint8, device=device)
    return noise // torch.randint(1, 9, (*shape[:2], 1, 1), dtype=torch.uint8, device=device)


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    unit: str
    task: Callable[[Any], Any]
    draw: Callable[[Shape, str], torch.Tensor] | None  # None where the inputs are plain numbers
    shapes: dict[str, Shape]  # of one input, by scale
    tiny: bool = False
    tolerance: float = 0.0  # as a share of the largest right value

    def units_per_task(self, scale: str) -> float:
        if self.tiny:
            return 1
        shape = self.shapes[scale]
        return 4 * math.prod(shape) / 1e9 if self.unit == "GB/s" else shape[0]


def by_scale(full: Shape, reduced: Shape, quick: Shape) -> dict[str, Shape]:
    return {"full": full, "reduced": reduced, "quick": quick}


JOBS = {
    job.name: job
    for job in (
        Job("noop", "no-op", "tasks/s", echo, None, by_scale((), (), ()), tiny=True),
        Job("small", "4 KB", "tasks/s", double, random_floats, by_scale((1024,), (1024,), (1024,)), True),
        Job(
            "roundtrip",
            "there and back",
            "GB/s",
            double,
            random_floats,
            by_scale((2**24,), (2**22,), (2**18,)),
        ),
        Job(
            "resnet",
            "ResNet-50",
            "images/s",
            classify,
            random_images,
            by_scale((256, 3, 224, 224), (4, 3, 64, 64), (1, 3, 32, 32)),
            tolerance=0.02,
        ),
        Job(
            "filter",
            "filter",
            "frames/s",
            blur,
            random_images,
            by_scale((8, 3, 1080, 1920), (2, 3, 540, 960), (2, 3, 90, 160)),
            tolerance=0.01,
        ),
    )
}


def make_case(job: Job, scale: str, device: str) -> tuple[list[Any], list[Any]]:
    """Distinct random inputs and their right answers, all on the CPU."""
    # Prime counts, so that a stale buffer from a ring of the usual sizes holds a different answer.
    count = 61 if job.tiny else 5
    if job.draw is None:
        numbers = torch.randperm(1000)[:count].tolist()
        return numbers, numbers
    inputs = [job.draw(job.shapes[scale], device) for _ in range(count)]
    return [x.cpu() for x in inputs], [job.task(x).cpu() for x in inputs]
