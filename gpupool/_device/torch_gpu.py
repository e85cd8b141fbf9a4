"""A GPU through torch alone: every copy ends before it returns. ROCm takes this form."""

import time
from typing import Any

import torch

from gpupool._device.cpu import Device
from gpupool._errors import GPUPoolError
from gpupool._os.memory import Segment
from gpupool._protocol.messages import Payload
from gpupool._protocol.status_page import StatusPage
from gpupool._serialize import decode, single_tensor
from gpupool._serialize.encode import Moves
from gpupool._shm.lending import bytes_at


def _allocator() -> Any:
    """Nested, since flattening them costs several times as much."""
    return torch.cuda.memory_stats_as_nested_dict()


class CudaDevice(Device):
    is_host = False
    _waited = 0.0

    def __init__(self, status_page: StatusPage) -> None:
        super().__init__(status_page)
        self.torch_device = torch.device("cuda", 0)
        torch.ones(1, device=self.torch_device).item()  # a GPU that cannot run a kernel fails here

    def memory_held(self) -> int | None:
        return _allocator()["reserved_bytes"]["all"]["current"]  # type: ignore[no-any-return]

    def free_memory(self) -> int:
        figures = _allocator()
        cached: int = figures["reserved_bytes"]["all"]["current"] - figures["allocated_bytes"]["all"]["current"]
        return torch.cuda.mem_get_info()[0] + cached

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def lock(self, segment: Segment) -> bool:
        return False

    def map_live(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        raise GPUPoolError("share(..., writable=True) reaches a GPU only through NVIDIA's driver. Use a snapshot.")

    def load_lone(self, payload: Payload) -> torch.Tensor:
        return single_tensor.load(payload).to(self.torch_device) if payload[2][0][2] else single_tensor.load(payload)

    def upload_small(self, data: bytes) -> torch.UntypedStorage:
        return self.upload_own(decode.own_copy(data))

    def upload_own(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        target = decode.own_memory(storage.nbytes(), self.torch_device)
        target.copy_(storage)
        return target

    def upload(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        return self.upload_own(torch.from_numpy(bytes_at(segment.address + offset, nbytes, segment)).untyped_storage())

    def start_download(self, moves: Moves) -> bool:
        return False

    def fence(self) -> None:
        began = time.perf_counter()
        self.wait_for_kernels()
        self._waited = time.perf_counter() - began

    def wait_for_task(self) -> float:
        return self._waited

    def wait_for_kernels(self) -> None:
        torch._C._cuda_synchronize()
