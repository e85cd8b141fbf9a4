"""A GPU through torch alone, where every copy is in the foreground and has ended when its call returns.

ROCm takes this form.
"""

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

    def upload(
        self, target: Target, source: bytes | int, nbytes: int, owner: object = None, background: bool = False
    ) -> Event:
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

    def free_memory(self) -> int:
        figures = _allocator_figures()
        cached: int = figures["reserved_bytes"]["all"]["current"] - figures["allocated_bytes"]["all"]["current"]
        return torch.cuda.mem_get_info()[0] + cached

    def reserved_memory(self) -> int | None:
        return _allocator_figures()["reserved_bytes"]["all"]["current"]  # type: ignore[no-any-return]

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
