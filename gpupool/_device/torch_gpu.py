"""A GPU through torch alone, where every copy is in the foreground and has ended when its call returns.

ROCm takes this form.
"""

import os
from typing import Any

import torch

from gpupool._device.device import ENDED, Device, Event, Fence, Target
from gpupool._errors import GPUPoolError
from gpupool._internals import of_torch
from gpupool._os.memory import Segment
from gpupool._protocol.status_page import StatusPage
from gpupool._serialize import decode
from gpupool._serialize.encode import BlockCopies
from gpupool._shm.lending import bytes_at

# So is CUDA_DEVICE_ORDER, which Lightning sets, but a worker's GPUs are already in order.
_READ_ONCE = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
)


def _allocator_figures(index: int) -> Any:
    """Nested, since flattening them costs several times as much."""
    return torch.cuda.memory_stats_as_nested_dict(index)


class TorchGPU(Device):
    """The GPU that this worker's arguments go to, and any others that it sees. Making it initialises CUDA."""

    is_host = False

    def __init__(self, status_page: StatusPage, index: int = 0) -> None:
        super().__init__(status_page)
        self.torch_device = torch.device("cuda", index)
        self._index = index
        self._others = [other for other in range(of_torch.gpu_count()) if other != index]
        torch.cuda.set_device(index)
        torch.ones(1, device=self.torch_device).item()  # a GPU that cannot run a kernel fails here
        self._variables = {name: os.environ.get(name) for name in _READ_ONCE}
        # Each copy of ours has one, for its target.
        self._own_allocations = 0

    def upload(
        self, target: Target, source: bytes | int, nbytes: int, owner: object = None, background: bool = False
    ) -> Event:
        self._own_allocations += 1
        if isinstance(source, bytes):
            on_host = decode.own_copy(source)
        else:
            on_host = torch.from_numpy(bytes_at(source, nbytes, owner)).untyped_storage()
        storage = target.untyped_storage() if isinstance(target, torch.Tensor) else target
        storage.copy_(on_host)
        return ENDED

    def download_in_background(self, copies: BlockCopies) -> bool:
        return False

    def record_fence(self, is_timed: bool) -> Fence:
        self.synchronize()
        return super().record_fence(is_timed)

    def synchronize(self) -> None:
        if self._others:
            torch.cuda.set_device(self._index)  # a task may have chosen another
            self._wait_for_others()
        of_torch.synchronize()

    def _others_in_use(self) -> list[int]:
        """Touching any other would make a context there, which takes memory."""
        return list(filter(of_torch.has_context, self._others))

    def _wait_for_others(self) -> None:
        for index in self._others_in_use():
            torch.cuda.synchronize(index)

    def _total(self, figure: str, kind: str) -> int:
        """One of the allocator's figures, over all the GPUs."""
        return sum([_allocator_figures(index)[figure]["all"][kind] for index in (self._index, *self._others_in_use())])

    def pin(self, segment: Segment) -> bool:
        return False

    def map_shared(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        raise GPUPoolError("share(..., writable=True) reaches a GPU only through NVIDIA's driver. Share it read-only.")

    def count_uses(self) -> int:
        return self._total("allocation", "allocated") - self._own_allocations

    def variables_set_too_late(self) -> list[str]:
        changed = [name for name, value in self._variables.items() if os.environ.get(name) != value]
        self._variables.update({name: os.environ.get(name) for name in changed})
        return changed

    def free_memory(self) -> int:
        """Where our own copies go."""
        figures = _allocator_figures(self._index)
        cached: int = figures["reserved_bytes"]["all"]["current"] - figures["allocated_bytes"]["all"]["current"]
        return torch.cuda.mem_get_info(self._index)[0] + cached

    def reserved_memory(self) -> int | None:
        return self._total("reserved_bytes", "current")

    def allocated_memory(self) -> int:
        return self._total("allocated_bytes", "current")

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()  # of every GPU
