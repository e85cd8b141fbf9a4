"""The race's jobs: what a task computes, its inputs, and the right answers."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from resnet import resnet50
from torch.nn import functional
from values import convert, rounds, size_of

Shape = tuple[int, ...]

FEWEST_TASKS = 12  # with fewer, filling and draining a pipeline would be much of the time
PERIOD = 65_521  # a prime, so that a piece copied to the wrong place shows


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


def one_kernel(device: str) -> float:
    return torch.ones((), device=device).item()


def wake(device: str) -> None:
    """Make the context and load the libraries, which every contender can do at the same time."""
    x = torch.ones(8, 8, 8, 8, device=device, dtype=torch.bfloat16 if device == "cuda" else torch.float32)
    (functional.conv2d(x, x, padding=4) @ x.new_ones(9, 9)).sum().item()


def random_floats(shape: Shape, device: str, index: int = 0) -> torch.Tensor:
    """A random stretch, repeated: drawing a gigabyte afresh would take seconds."""
    x = torch.empty(math.prod(shape), device=device)
    stretch = torch.randn(min(PERIOD, len(x)), device=device)
    whole = len(x) - len(x) % len(stretch)
    x[:whole].view(-1, len(stretch)).copy_(stretch)
    x[whole:] = stretch[: len(x) - whole]
    return x.view(shape)


def random_images(shape: Shape, device: str, index: int = 0) -> torch.Tensor:
    """Noise with a brightness for each channel of each image, since to a network all plain noise is alike."""
    noise = torch.randint(256, shape, dtype=torch.uint8, device=device)
    return noise // torch.randint(1, 9, (*shape[:2], 1, 1), dtype=torch.uint8, device=device)


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    unit: str
    task: Callable[[Any], Any]
    draw: Callable[[Shape, str, int], Any] | None  # makes the n-th input. None where the inputs are plain numbers
    shapes: dict[str, Shape]  # of one input, by scale
    size: Literal["tiny", "large", "giant"] = "large"
    tolerance: float = 0.0  # as a share of the largest right value
    mode: Literal["map", "submit", "shared", "kept", "first", "second"] = "map"
    base: str | None = None  # the job whose inputs and rivals this one uses. Only gpupool enters a job that has one
    variant: str = ""  # how it differs from that job
    retries: int = 0
    chunksize: int = 1
    variety: int = 5  # of inputs. A prime, so that a stale buffer from a ring of the usual sizes holds another answer
    fewest: int = FEWEST_TASKS
    stretch: float = 1.0  # of a pass's length, where a target turns on a few percent: filling a pipeline takes some ms

    @property
    def is_exact(self) -> bool:
        """Whether the CPU gives the very answers that a GPU does."""
        return not self.tolerance

    @property
    def times_a_start(self) -> bool:
        return self.mode in ("first", "second")

    def units(self, inputs: list[Any], tasks: int) -> float:
        if self.unit == "GB/s":
            return sum(rounds([size_of(item) for item in inputs], tasks)) / 1e9
        return tasks if self.unit == "tasks/s" else tasks * len(inputs[0])


def by_scale(full: Shape, reduced: Shape | None = None, quick: Shape | None = None) -> dict[str, Shape]:
    return {"full": full, "reduced": reduced or full, "quick": quick or reduced or full}


def vary(job: Job, suffix: str, how: str, **changes: Any) -> Job:
    names = {"name": f"{job.name}-{suffix}", "title": f"{job.title}, {how}", "base": job.base or job.name}
    return replace(job, variant=f"{job.variant}, {how}".removeprefix(", "), **names, **changes)


def from_shared_data(job: Job) -> Job:
    return vary(job, "shared", "shared data", mode="shared")


def with_retries(job: Job) -> Job:
    return vary(job, "retries", "retries=1", retries=1)


NOOP = Job("noop", "no-op map", "tasks/s", echo, None, by_scale(()), "tiny", variety=61)
SMALL = Job("small", "4 KB", "tasks/s", double, random_floats, by_scale((1024,)), "tiny", variety=61)
ROUNDTRIP = Job("roundtrip", "there and back", "GB/s", double, random_floats, by_scale((2**24,), (2**22,), (2**18,)))
RESNET = Job(
    "resnet",
    "ResNet-50",
    "images/s",
    classify,
    random_images,
    by_scale((256, 3, 224, 224), (4, 3, 64, 64), (1, 3, 32, 32)),
    tolerance=0.02,
    stretch=5,
)
FILTER = Job(
    "filter",
    "filter",
    "frames/s",
    blur,
    random_images,
    by_scale((8, 3, 1080, 1920), (2, 3, 540, 960), (2, 3, 90, 160)),
    tolerance=0.01,
    stretch=3,
)

# In the order run: a first pool must be its process's first, and retries and keeping results replace the pool.
JOBS = {
    job.name: job
    for job in (
        Job("first", "first result, first pool", "s", one_kernel, None, by_scale(()), mode="first"),
        Job("second", "first result, second pool", "s", one_kernel, None, by_scale(()), mode="second"),
        NOOP,
        replace(NOOP, name="submit", title="no-op submit, one at a time", mode="submit"),
        SMALL,
        vary(SMALL, "chunks", "chunksize=64", chunksize=64),
        ROUNDTRIP,
        from_shared_data(ROUNDTRIP),
        RESNET,
        FILTER,
        from_shared_data(FILTER),
        with_retries(RESNET),
        with_retries(from_shared_data(FILTER)),
        replace(ROUNDTRIP, name="kept", title="every result kept", mode="kept"),
    )
}


def make_case(job: Job, scale: str, device: str) -> tuple[list[Any], list[Any]]:
    """Distinct random inputs and their right answers, all on the CPU. An exact job never touches `device`."""
    if job.draw is None:
        numbers = torch.randperm(1000)[: job.variety].tolist()
        return numbers, numbers
    inputs = [job.draw(job.shapes[scale], "cpu" if job.is_exact else device, index) for index in range(job.variety)]
    answers = [convert(job.task(item), torch.Tensor.cpu) for item in inputs]
    return [convert(item, torch.Tensor.cpu) for item in inputs], answers
