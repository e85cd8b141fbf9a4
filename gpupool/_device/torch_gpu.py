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

# So is CUDA_DEVICE_ORDER, which Lightning sets, but a worker has only one GPU to put in order.
_READ_ONCE = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
)


def _allocator_figures() -> Any:
    """Nested, since flattening them costs several times as much."""
    return torch.cuda.memory_stats_as_nested_dict()


class TorchGPU(Device):
    """The one GPU that this worker sees. Making it initialises CUDA."""

    is_host = False

    def __init__(self, status_page: StatusPage) -> None:
        super().__init__(status_page)
        self.torch_device = torch.device("cuda", 0)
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

    def download(self, copies: BlockCopies, background: bool = False) -> Event | None:
        return super().download(copies, background=False)

    def record_fence(self) -> Fence:
        self.synchronize()
        return super().record_fence()

    def synchronize(self) -> None:
        of_torch.synchronize()

    def pin(self, segment: Segment) -> bool:
        return False

    def map_shared(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        raise GPUPoolError("share(..., writable=True) reaches a GPU only through NVIDIA's driver. Share it read-only.")

    def count_uses(self) -> int:
        allocations: int = _allocator_figures()["allocation"]["all"]["allocated"]
        return allocations - self._own_allocations

    def variables_set_too_late(self) -> list[str]:
        changed = [name for name, value in self._variables.items() if os.environ.get(name) != value]
        self._variables.update({name: os.environ.get(name) for name in changed})
        return changed

    def free_memory(self) -> int:
        figures = _allocator_figures()
        cached: int = figures["reserved_bytes"]["all"]["current"] - figures["allocated_bytes"]["all"]["current"]
        return torch.cuda.mem_get_info()[0] + cached

    def reserved_memory(self) -> int | None:
        return _allocator_figures()["reserved_bytes"]["all"]["current"]  # type: ignore[no-any-return]

    def allocated_memory(self) -> int:
        return _allocator_figures()["allocated_bytes"]["all"]["current"]  # type: ignore[no-any-return]

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
