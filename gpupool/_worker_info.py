"""Which worker this process is, if it is one."""

import dataclasses
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    """A worker's device, and its place among the pool's workers. `current_worker()` returns one.

    In a task that has `ranks`, it is a place in that group instead, and `device` is `cuda:LOCAL_RANK`.
    """

    # `cuda:0` or `cpu`: a worker sees only its own GPUs, and this is the first.
    device: "torch.device"
    # That GPU's index as the caller counts, or None on the CPU.
    gpu_index: int | None
    # From 0 to `world_size` - 1. A worker's replacement has the same rank.
    rank: int
    # How many workers the pool has.
    world_size: int


_current: WorkerInfo | None = None


def set_current_worker(info: WorkerInfo) -> None:
    global _current
    _current = info


def current_worker() -> WorkerInfo | None:
    """The worker that is running this code, or None outside one."""
    return _current
