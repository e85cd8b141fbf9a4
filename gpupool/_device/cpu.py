"""What the pipeline needs of a device. This one is the CPU, where every copy ends before it returns."""

import time

import torch

from gpupool._os import machine
from gpupool._os.memory import Segment
from gpupool._protocol.messages import DOWNLOAD, Payload
from gpupool._protocol.status_page import StatusPage
from gpupool._serialize import decode, encode, single_tensor
from gpupool._serialize.encode import Moves
from gpupool._serialize.layout import Span
from gpupool._shm import parallel_copy
from gpupool._shm.lending import bytes_at


def private_copy(segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
    storage = decode.own_memory(nbytes)
    parallel_copy.copy(storage.data_ptr(), segment.address + offset, nbytes, (storage, segment))
    return storage


class Device:
    torch_device = decode.CPU
    # Whether tensors on this device can lie in shared memory, and so need no upload.
    is_host = True

    def __init__(self, status_page: StatusPage) -> None:
        self._status_page = status_page
        # While a trace is on: lane, start and end.
        self.spans: list[tuple[int, float, float]] | None = None

    def memory_held(self) -> int | None:
        return None

    def free_memory(self) -> int:
        return machine.free_memory()

    def release_cache(self) -> None:
        pass

    # Shared memory.

    def lock(self, segment: Segment) -> bool:
        """Prepare `segment` for copies that run beside a task. Returns whether they can."""
        return True

    def unlock(self, segment: Segment) -> None:
        pass

    def map_live(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        """Shared memory itself, as memory of this device."""
        return torch.from_numpy(bytes_at(segment.address + offset, nbytes, segment)).untyped_storage()

    def tidy(self) -> None:
        pass

    # Copies that a task waits for.

    def load_lone(self, payload: Payload) -> torch.Tensor:
        return single_tensor.load(payload)

    def upload_small(self, data: bytes) -> torch.UntypedStorage:
        return decode.own_copy(data)

    def upload_own(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """`storage` is ours, on the host, and nothing else uses it."""
        return storage

    def upload(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        """It is complete after `wait_for_uploads`."""
        return private_copy(segment, offset, nbytes)

    def wait_for_uploads(self) -> None:
        pass

    def read_small(self, address: int, nbytes: int) -> bytes | None:
        """From the device's own memory. None if torch has to do it."""
        return None

    def download_small(self, spans: list[Span]) -> list[bytes]:
        return [span.read() for span in spans]

    def download(self, moves: Moves) -> None:
        encode.write_each(moves)

    # Copies beside a task, of memory that `lock` has accepted.

    def upload_ahead(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        """It is complete after `wait_for_upload`."""
        return private_copy(segment, offset, nbytes)

    def wait_for_upload(self, storage: torch.UntypedStorage) -> None:
        pass

    def start_download(self, moves: Moves) -> bool:
        """Write to the landing pipe once the values are in their blocks.

        Returns False, having done nothing, if it cannot.
        """
        began = time.perf_counter()
        self.download(moves)
        if self.spans is not None:
            self.spans.append((DOWNLOAD, began, time.perf_counter()))
        self._status_page.downloads += 1
        return True

    @property
    def is_copying(self) -> bool:
        """Whether it holds memory for copies, until the next wait."""
        return False

    # Waiting.

    def fence(self) -> None:
        """Mark all work so far, on every stream. Until `wait_for_fence`, these copies queue behind it."""

    def wait_for_task(self) -> float:
        """Wait for the current stream. Returns the seconds that it worked since the fence: infinity for all of them."""
        return 0.0

    def wait_for_fence(self) -> None:
        """Also for a `download` behind it. Raises if the device is beyond use."""

    def wait_until_fixed(self) -> None:
        """After `start_download`, and before any code of the user's, which might overwrite the values."""

    def wait_for_kernels(self) -> None:
        """Wait for all work and all copies, on every stream. Raises if the device is beyond use."""
