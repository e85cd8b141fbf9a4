"""Assigning devices to workers, from `devices`, `gpus_per_worker`, `max_workers` and `workers_per_device`."""

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from gpupool._launch.discovery import GPU, GPUs
from gpupool._launch.free.reservations import Reservations
from gpupool._options import Options

_CHOICES = "'cuda', 'free', 'cpu', or a list of GPU indices, 'cuda:N', torch.device, 'cpu' and lists of GPUs"


def label_of(gpu_indices: Iterable[int]) -> str:
    """What errors and tables call a worker's device: "cpu", "cuda:2", or for several GPUs "cuda:2,3"."""
    indices = ",".join(map(str, gpu_indices))
    return f"cuda:{indices}" if indices else "cpu"


class Placement(NamedTuple):
    """The device that one worker is assigned: its GPUs, in the order that it sees them, or none for the CPU."""

    gpus: tuple[GPU, ...]

    @property
    def gpu_index(self) -> int | None:
        """Of the first, as the caller counts."""
        return self.gpus[0].number if self.gpus else None

    @property
    def entry(self) -> str:
        """The value of CUDA_VISIBLE_DEVICES that selects them."""
        return ",".join(gpu.entry for gpu in self.gpus)

    @property
    def label(self) -> str:
        return label_of(gpu.number for gpu in self.gpus)


CPU = Placement(())


def _is_integer(value: object) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and not getattr(value, "ndim", 0)


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes) and not _is_integer(value)


def _parse(device: Any) -> str | int:
    """A GPU's index, "cpu", or "cuda" for every GPU."""
    if _is_integer(device):
        return operator.index(device)
    if not isinstance(device, str | torch.device):
        raise TypeError(f"{device!r} is no device. devices is {_CHOICES}")
    if match := re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device)):
        kind, index = match.groups()
        return int(index) if kind == "cuda" and index else kind
    if asks_for_free(device):
        raise ValueError("'free' cannot be in a list. Write devices='free', and say how many with max_workers")
    raise ValueError(f"unknown device {str(device)!r}. devices is {_CHOICES}")


def _resolve(device: str | int, find_gpus: Callable[[], GPUs]) -> list[GPU]:
    """`device` is not the CPU."""
    gpus = find_gpus().all()
    if not gpus:
        name = device if isinstance(device, str) else f"cuda:{device}"
        why_none = find_gpus().why_none
        raise ValueError(f"devices asks for {name}, but there is no GPU: {why_none}. The only choice here is 'cpu'")
    if isinstance(device, str):
        return gpus
    if not 0 <= device < len(gpus):
        raise ValueError(f"there is no GPU {device}. The choices here are {list(range(len(gpus)))} and 'cpu'")
    return [gpus[device]]


def _together(devices: Sequence[str | int], find_gpus: Callable[[], GPUs]) -> Placement:
    """One worker's."""
    if "cpu" in devices or not devices:
        raise ValueError(f"{list(devices)} cannot be one worker's GPUs. Only GPUs can be given to a worker together")
    place = Placement(tuple(gpu for device in devices for gpu in _resolve(device, find_gpus)))
    if len(set(place.gpus)) < len(place.gpus):
        raise ValueError(f"{list(devices)} gives one worker the same GPU twice")
    return place


def _in_runs(devices: Sequence[str | int], size: int, find_gpus: Callable[[], GPUs]) -> list[Placement]:
    """Each `size` GPUs in a row go to one worker. Of "cuda", but not of a list, some may be left over."""
    if list(devices) == ["cuda"]:
        found = find_gpus()
        if len(found.entries) < size:
            reason = f"{len(found.entries)} can be seen" if found.entries else f"there is no GPU: {found.why_none}"
            raise ValueError(f"gpus_per_worker={size} needs {size} GPUs, and {reason}")
        devices = range(len(found.entries) // size * size)
    elif "cpu" in devices:
        raise ValueError(f"gpus_per_worker={size} needs GPUs, and devices asks for the CPU")
    elif len(devices) % size:
        raise ValueError(f"gpus_per_worker={size} does not divide the {len(devices)} in devices={list(devices)}")
    return [_together(devices[start : start + size], find_gpus) for start in range(0, len(devices), size)]


def _places_for(device: Any, find_gpus: Callable[[], GPUs]) -> list[Placement]:
    """For one member of `devices`."""
    if _is_list(device):
        return [_together(list(map(_parse, device)), find_gpus)]
    parsed = _parse(device)
    return [CPU] if parsed == "cpu" else [Placement((gpu,)) for gpu in _resolve(parsed, find_gpus)]


def _check(places: list[Placement], size: int) -> None:
    for place in places:
        if size > 1 and len(place.gpus) != size:
            raise ValueError(f"gpus_per_worker={size}, but devices gives a worker {place.label}. Give only one of them")
    # Retries and process groups take workers with different labels for workers on different GPUs.
    for one, other in itertools.combinations(dict.fromkeys(places), 2):
        if not set(one.gpus).isdisjoint(other.gpus):
            raise ValueError(
                f"devices gives one worker {one.label} and another {other.label}. Two workers have either the same "
                "GPUs in the same order, or none in common"
            )


def asks_for_free(devices: Any) -> bool:
    return isinstance(devices, str) and devices == "free"


def take_free(reservations: Reservations, options: Options, find_gpus: Callable[[], GPUs]) -> list[int]:
    """What "free" stands for. It may wait."""
    if not find_gpus().entries:
        raise ValueError(f"devices asks for a free GPU, but there is no GPU: {find_gpus().why_none}")
    size = options.gpus_per_worker
    _in_runs(["cuda"], size, find_gpus)  # it raises if there are too few ever to be free
    return [gpu.number for gpu in reservations.wait_for(find_gpus().all(), size, options.max_workers)]


def place_workers(devices: Any, options: Options, find_gpus: Callable[[], GPUs]) -> list[Placement]:
    """Each worker's device, by rank. They are assigned round-robin. `find_gpus` is called only if GPUs matter."""
    size = options.gpus_per_worker
    if devices is None:
        devices = "cuda" if size > 1 or find_gpus().entries else "cpu"
    if _is_integer(devices):
        other = f", or max_workers={devices} for that many workers" if devices > 0 else ""
        raise TypeError(f"devices={devices} is ambiguous. Write devices=[{devices}] for the GPU with that index{other}")
    members = list(devices) if _is_list(devices) else [devices]
    if not members:
        raise ValueError(f"devices is empty. It is {_CHOICES}")
    if size > 1 and not any(map(_is_list, members)):
        places = _in_runs(list(map(_parse, members)), size, find_gpus)
    else:
        places = [place for member in members for place in _places_for(member, find_gpus)]
    _check(places, size)
    count = options.max_workers or len(places) * (options.workers_per_device or 1)
    return [places[rank % len(places)] for rank in range(count)]
