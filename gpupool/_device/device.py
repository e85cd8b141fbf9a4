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

# A smaller copy is over sooner than it could be arranged to run in the background.
WORTH_OVERLAPPING = 2 << 20

# Memory of the device that is to be filled: a storage, or a tensor that is all of its storage.
Target = torch.Tensor | torch.UntypedStorage


class Event(NamedTuple):
    """A point in the device's work. What is launched after `wait`, on any stream, comes after it."""

    wait: Callable[[], object]


class Fence(NamedTuple):
    """A point after all work so far, on every stream, and before all later work.

    `wait` holds up the host until then, and raises if the device is beyond use. It returns the seconds that the
    current stream's kernels ran on after the fence was recorded: infinity, if they were not timed.
    """

    wait: Callable[[], float]


ENDED = Event(lambda: None)
_REACHED = Fence(lambda: 0.0)


class Device:
    """The CPU as a device, and the base of the others."""

    torch_device = decode.CPU
    # Whether tensors on this device can lie in shared memory, and so need no upload.
    is_host = True
    # Whether it holds memory for copies in the background, until the next wait for a fence or `synchronize`.
    is_copying = False
    # If there is one: the quickest way to a few bytes of an idle GPU.
    read_small: ReadGPU | None = None
    # If it can launch ahead: the same for `read_later`.
    read_small_later: ReadGPU | None = None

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

    def upload_many(self, targets: list[Target], pieces: list[bytes]) -> None:
        """Fill each target from its piece, in the foreground. No piece is empty."""
        for target, piece in zip(targets, pieces, strict=True):
            self.upload(target, piece, len(piece))

    def download(self, copies: BlockCopies, is_fenced: bool = False) -> None:
        """Copy large spans into blocks. Those are filled when it returns, or else once the latest fence is reached."""
        encode.write_each(copies)

    def adopt_result(self, tensor: torch.Tensor) -> torch.Tensor:
        """An alias to download in its place, once the worker has dropped `tensor`.

        If the alias then has its storage to itself, no later task can write there, and a copy is saved.
        """
        return tensor

    def download_in_background(self, copies: BlockCopies) -> bool:
        """Returns whether it could. Later work may overwrite the spans. The status page counts the download's end."""
        began = time.perf_counter()
        encode.write_each(copies)
        if self.timeline is not None:
            self.timeline.append((DOWNLOAD, began, time.perf_counter()))
        self._status_page.downloads += 1
        return True

    def read(self, spans: list[Span]) -> list[bytes]:
        """The bytes of small spans."""
        return encode.read_each(spans)

    # Launching ahead. Only a device that says that it can has the other methods.

    def can_launch_ahead(self) -> bool:
        """Whether code may run on the host while the kernels of earlier code are still queued."""
        return False

    def count_computed(self) -> None:
        """Have the device count a task on the status page, at the latest fence."""
        raise NotImplementedError

    def read_later(self, spans: list[Span]) -> list[bytes]:
        """`read` behind a fence. It returns stand-ins, which may be sent from `finish_reads` until the next call."""
        raise NotImplementedError

    def protect_reads(self) -> None:
        """More of the user's code is about to run, which must not change what `read_later` has promised."""
        raise NotImplementedError

    def finish_reads(self) -> None:
        raise NotImplementedError

    # Waiting.

    def record_fence(self, is_timed: bool) -> Fence:
        """It can be waited for until the one after next is recorded."""
        return _REACHED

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
