"""Assigning a device to each worker, from the executor's `devices`, `max_workers` and `workers_per_device`."""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from gpupool._launch.discovery import GPUs

_CHOICES = "'cuda', 'cpu', or a list of GPU indices, 'cuda:N', torch.device and 'cpu'"


class Placement(NamedTuple):
    """The device that one worker is assigned."""

    # As the caller counts GPUs. None for the CPU.
    gpu_index: int | None
    # The entry of CUDA_VISIBLE_DEVICES that selects that GPU. Empty for the CPU.
    entry: str

    @property
    def label(self) -> str:
        return "cpu" if self.gpu_index is None else f"cuda:{self.gpu_index}"


CPU = Placement(None, "")


def _is_integer(value: object) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and not getattr(value, "ndim", 0)


def _parse(device: Any) -> str | int:
    """A GPU's index, "cpu", or "cuda" for every GPU."""
    if _is_integer(device):
        return operator.index(device)
    if not isinstance(device, str | torch.device):
        raise TypeError(f"{device!r} is no device. devices is {_CHOICES}")
    if match := re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device)):
        kind, index = match.groups()
        return int(index) if kind == "cuda" and index else kind
    raise ValueError(f"unknown device {str(device)!r}. devices is {_CHOICES}")


def _resolve(device: str | int, find_gpus: Callable[[], GPUs]) -> list[Placement]:
    if device == "cpu":
        return [CPU]
    entries, why_none = find_gpus()
    if not entries:
        name = device if isinstance(device, str) else f"cuda:{device}"
        raise ValueError(f"devices asks for {name}, but there is no GPU: {why_none}. The only choice here is 'cpu'")
    if isinstance(device, str):
        return [Placement(index, entry) for index, entry in enumerate(entries)]
    if not 0 <= device < len(entries):
        raise ValueError(f"there is no GPU {device}. The choices here are {list(range(len(entries)))} and 'cpu'")
    return [Placement(device, entries[device])]


def place_workers(
    devices: Any, max_workers: int | None, workers_per_device: int | None, find_gpus: Callable[[], GPUs]
) -> list[Placement]:
    """Each worker's device, by rank. They are assigned round-robin. `find_gpus` is called only if GPUs matter."""
    if devices is None:
        devices = "cuda" if find_gpus().entries else "cpu"
    if _is_integer(devices):
        raise TypeError(
            f"devices={devices} is ambiguous. Write devices=[{devices}] for the GPU with that index, "
            f"or max_workers={devices} for that many workers"
        )
    is_list = isinstance(devices, Iterable) and not isinstance(devices, str | bytes)
    parsed = [_parse(device) for device in (devices if is_list else [devices])]
    if not parsed:
        raise ValueError(f"devices is empty. It is {_CHOICES}")
    places = [place for device in parsed for place in _resolve(device, find_gpus)]
    count = max_workers or len(places) * (workers_per_device or 1)
    return [places[rank % len(places)] for rank in range(count)]
