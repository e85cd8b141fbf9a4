"""The awkward shapes: jobs whose arguments are very small, very large, uneven, many, strided, or a model."""

import functools

import torch
from jobs import Job, Shape, by_scale, double, random_floats
from resnet import resnet50
from torch import nn
from values import convert

SMALLEST = 256  # floats, of the sizes that differ
GOLDEN_RATIO = (5**0.5 - 1) / 2


def double_each(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: x * 2 for name, x in tensors.items()}


def apply_model(pair: tuple[nn.Module, torch.Tensor]) -> torch.Tensor:
    model, images = pair
    return model(images)


def uneven(shape: Shape, device: str, index: int) -> torch.Tensor:
    """Spread evenly on a log scale, in an order where even the first few are a fair sample."""
    return random_floats((round(SMALLEST * (shape[0] / SMALLEST) ** ((0.5 + index * GOLDEN_RATIO) % 1)),), device)


def many(shape: Shape, device: str, index: int) -> dict[str, torch.Tensor]:
    return {f"tensor{number}": torch.randn(shape[1:], device=device) for number in range(shape[0])}


def transposed(shape: Shape, device: str, index: int) -> torch.Tensor:
    return random_floats(shape[::-1], device).T


def stepped(shape: Shape, device: str, index: int) -> torch.Tensor:
    return random_floats((shape[0], 2 * shape[1]), device)[:, ::2]


@functools.cache
def template() -> nn.Module:
    return resnet50()


def model_and_images(shape: Shape, device: str, index: int) -> tuple[nn.Module, torch.Tensor]:
    """Each model has weights of its own, so that nobody can upload one and keep it."""
    model = convert(template(), lambda x: x.to(device, copy=True))
    model[-1].weight.copy_(model[-1].weight.roll(index, 0))
    return model, torch.rand(shape, device=device)


def tiny(name: str, title: str, floats: int) -> Job:
    return Job(name, title, "tasks/s", double, random_floats, by_scale((floats,)), "tiny", variety=61)


MATRIX = by_scale((2048, 2048), (1024, 1024), (256, 384))

# The gigabyte is last, so that a contender which it defeats need not be started again.
SHAPES = {
    job.name: job
    for job in (
        tiny("1kb", "1 KB", 2**8),
        tiny("32kb", "32 KB", 2**13),
        tiny("128kb", "128 KB", 2**15),
        Job("1mb", "1 MB", "tasks/s", double, random_floats, by_scale((2**18,)), variety=13),
        Job("16mb", "16 MB", "GB/s", double, random_floats, by_scale((2**22,), quick=(2**19,))),
        Job("uneven", "sizes that differ", "GB/s", double, uneven, by_scale((2**22,), quick=(2**17,)), variety=127),
        Job("dict", "dict of small tensors", "tasks/s", double_each, many, by_scale((500, 256), quick=(20, 256))),
        Job("transposed", "transposed", "GB/s", double, transposed, MATRIX),
        Job("stepped", "every other column", "GB/s", double, stepped, MATRIX),
        Job(
            "model",
            "ResNet-50 as an argument",
            "tasks/s",
            apply_model,
            model_and_images,
            by_scale((8, 3, 224, 224), (1, 3, 32, 32)),
            tolerance=0.02,
            variety=2,
            fewest=6,
        ),
        Job(
            "1gb",
            "1 GB",
            "GB/s",
            double,
            random_floats,
            by_scale((2**28,), (2**25,), (2**20,)),
            "giant",
            variety=2,
            fewest=5,
        ),
    )
}
