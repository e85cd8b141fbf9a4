"""What a worker needs of its device. This one is the CPU, where every copy has ended when its call returns.

A copy is made in the foreground, on the task's own stream, or in the background, beside whatever task runs next.
"""

import contextlib
import ctypes
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from gpupool._os import machine
from gpupool._os.memory import Segment
from gpupool._protocol.messages import DOWNLOAD
from gpupool._protocol.status_page import StatusPage
from gpupool._serialize import decode, encode
from gpupool._serialize.encode import BlockCopies
from gpupool._serialize.layout import Span
from gpupool._serialize.small_tensor import ReadGPU
from gpupool._shm import parallel_copy
from gpupool._shm.lending import bytes_at

# Memory of the device that is to be filled: a storage, or a tensor that is all of its storage.
Target = torch.Tensor | torch.UntypedStorage


class Event(NamedTuple):
    """A point in the device's work that the host can wait for."""

    wait: Callable[[], object]


class Fence(NamedTuple):
    """An event after all work so far, on every stream.

    `wait` returns the time at which the current stream's kernels ended. It raises if the device is beyond use.
    """

    wait: Callable[[], float]


ENDED = Event(lambda: None)


class Device:
    """The CPU as a device, and the base of the others."""

    torch_device = decode.CPU
    # Whether tensors on this device can lie in shared memory, and so need no upload.
    is_host = True
    # Whether it holds memory for copies in the background, until the next wait for a fence or `synchronize`.
    is_copying = False
    # If there is one: the quickest way to a few bytes of an idle GPU.
    read_small: ReadGPU | None = None

    def __init__(self, status_page: StatusPage) -> None:
        self._status_page = status_page
        # While a trace is on: lane, start and end.
        self.timeline: list[tuple[int, float, float]] | None = None

    # Copies.

    def upload(
        self, target: Target, source: bytes | int, nbytes: int, owner: object = None, background: bool = False
    ) -> Event:
        """Fill `target` from `source`: bytes, or an address on the host that `owner` keeps valid.

        In the foreground, the current stream may use `target` at once, and any other after the event. In the
        background, which needs pinned memory, none may before it. Unpinned memory has been read when this returns.
        """
        if isinstance(source, bytes):
            ctypes.memmove(target.data_ptr(), source, nbytes)
        else:
            parallel_copy.copy(target.data_ptr(), source, nbytes, (target, owner))
        return ENDED

    def download(self, copies: BlockCopies, background: bool = False) -> Event | None:
        """Copy large spans into blocks. Behind a fence, the copy begins when that has been reached.

        Returns None if it is made in the foreground, as it is wherever it cannot be otherwise. The blocks are then
        filled, or will be once the fence has been waited for. In the background, the spans may be overwritten after
        the event, and the status page counts the download when the blocks are filled.
        """
        began = time.perf_counter()
        encode.write_each(copies)
        if not background:
            return None
        if self.timeline is not None:
            self.timeline.append((DOWNLOAD, began, time.perf_counter()))
        self._status_page.downloads += 1
        return ENDED

    def read(self, spans: list[Span]) -> list[bytes]:
        """The bytes of small spans."""
        return encode.read_each(spans)

    # Waiting.

    def record_fence(self) -> Fence:
        """Until it has been waited for, copies queue behind it, and the host need not wait to start them."""
        now = time.perf_counter()
        return Fence(lambda: now)

    def synchronize(self) -> None:
        """Wait for all kernels and copies, on every stream. Raises if the device is beyond use.

        Like `record_fence`, it first undoes any lesser harm that user code has done.

        The caller knows a worker that is stuck in a kernel by this name on top of its stack, or `wait_for_fence`.
        """

    # Shared memory of the host.

    def pin(self, segment: Segment) -> bool:
        """Prepare `segment` for copies in the background. Returns whether it can have them."""
        return True

    def unpin(self, segment: Segment) -> None:
        """`segment` will not be used again, or not before another `pin`."""

    def is_pinned(self, segment: Segment) -> bool:
        """Whether the driver holds its pages, which must then stay."""
        return False

    def map_shared(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        """Shared memory itself, as memory of this device."""
        return torch.from_numpy(bytes_at(segment.address + offset, nbytes, segment)).untyped_storage()

    def tidy(self) -> None:
        """Finish unpinning what tensors were still using."""

    # What user code has done with it.

    def count_uses(self) -> int:
        """It grows when tasks compute on a GPU, and not with our own copies. 0 if unknown. Any thread may ask."""
        return 0

    def variables_set_too_late(self) -> list[str]:
        """Those that have changed since the last call, and are read only when the device is opened."""
        return []

    def adopt_thread(self) -> None:
        """Let the calling thread use the methods above."""

    # The device's own memory.

    def free_memory(self) -> int:
        return machine.free_memory()

    def reserved_memory(self) -> int | None:
        return None

    def allocated_memory(self) -> int:
        return 0

    def empty_cache(self) -> None:
        pass

    def release_cache(self) -> None:
        """Empty the cache of an idle worker. What tensors and live CUDA graphs hold stays."""
        with contextlib.suppress(RuntimeError):  # a task's thread has caused a fault, which the next task will report
            self.empty_cache()
