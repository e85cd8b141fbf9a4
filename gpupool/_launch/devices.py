"""From the executor's arguments to one device for each worker."""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from gpupool._launch.discovery import GPUs

_CHOICES = "'cuda', 'cpu', or a list of GPU indices, 'cuda:N', torch.device and 'cpu'"


class Placement(NamedTuple):
    gpu_index: int | None
    pin: str

    @property
    def label(self) -> str:
        return "cpu" if self.gpu_index is None else f"cuda:{self.gpu_index}"


CPU = Placement(None, "")


def _is_integer(value: object) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and not getattr(value, "ndim", 0)


def _parse(entry: Any) -> str | int:
    """A GPU's index, "cpu", or "cuda" for every GPU."""
    if _is_integer(entry):
        return operator.index(entry)
    if not isinstance(entry, str | torch.device):
        raise TypeError(f"{entry!r} is no device. devices is {_CHOICES}")
    if match := re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(entry)):
        return int(match[2]) if match[1] == "cuda" and match[2] else match[1]
    raise ValueError(f"unknown device {str(entry)!r}. devices is {_CHOICES}")


def _resolve(entry: str | int, find_gpus: Callable[[], GPUs]) -> list[Placement]:
    if entry == "cpu":
        return [CPU]
    pins, why_none = find_gpus()
    if not pins:
        name = entry if isinstance(entry, str) else f"cuda:{entry}"
        raise ValueError(f"devices asks for {name}, but there is no GPU: {why_none}. The only choice here is 'cpu'")
    if isinstance(entry, str):
        return [Placement(index, pin) for index, pin in enumerate(pins)]
    if not 0 <= entry < len(pins):
        raise ValueError(f"there is no GPU {entry}. The choices here are {list(range(len(pins)))} and 'cpu'")
    return [Placement(entry, pins[entry])]


def place_workers(
    devices: Any, max_workers: int | None, workers_per_device: int | None, find_gpus: Callable[[], GPUs]
) -> list[Placement]:
    if devices is None:
        devices = "cuda" if find_gpus().pins else "cpu"
    if _is_integer(devices):
        raise TypeError(
            f"devices={devices} is ambiguous. Write devices=[{devices}] for the GPU with that index, "
            f"or max_workers={devices} for that many workers"
        )
    many = isinstance(devices, Iterable) and not isinstance(devices, str | bytes)
    entries = [_parse(entry) for entry in (devices if many else [devices])]
    if not entries:
        raise ValueError(f"devices is empty. It is {_CHOICES}")
    places = [place for entry in entries for place in _resolve(entry, find_gpus)]
    count = max_workers or len(places) * (workers_per_device or 1)
    return [places[rank % len(places)] for rank in range(count)]
