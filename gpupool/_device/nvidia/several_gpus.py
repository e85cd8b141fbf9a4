"""A worker that has several GPUs. The first has the fast path, and the others are waited for and read through torch."""

import torch

from gpupool._device.device import Event, Fence, Target
from gpupool._device.nvidia.device import NvidiaGPU
from gpupool._device.nvidia.pinning import PinnedSegments
from gpupool._internals import of_torch
from gpupool._protocol.status_page import StatusPage
from gpupool._serialize import encode
from gpupool._serialize.encode import BlockCopies
from gpupool._serialize.layout import Span


def _is_on_another_gpu(span: Span) -> bool:
    with of_torch.ignoring_subclasses():
        return isinstance(span.owner, torch.Tensor) and span.owner.get_device() > 0


class SeveralGPUs(NvidiaGPU):
    """The driver's calls go to the current GPU, which a task may have changed. So they first return to `cuda:0`."""

    def __init__(self, status_page: StatusPage, pinned: PinnedSegments) -> None:
        super().__init__(status_page, pinned)
        self.read_small = None  # it is given only an address, which does not say which GPU

    def upload(
        self, target: Target, source: bytes | int, nbytes: int, owner: object = None, background: bool = False
    ) -> Event:
        torch.cuda.set_device(0)
        return super().upload(target, source, nbytes, owner, background)

    def upload_many(self, targets: list[Target], pieces: list[bytes]) -> None:
        torch.cuda.set_device(0)
        super().upload_many(targets, pieces)

    def download(self, copies: BlockCopies, is_fenced: bool = False) -> None:
        super().download(self._download_from_others(copies), is_fenced)

    def download_in_background(self, copies: BlockCopies) -> bool:
        torch.cuda.set_device(0)
        return not any(_is_on_another_gpu(span) for span, _ in copies) and super().download_in_background(copies)

    def _download_from_others(self, copies: BlockCopies) -> BlockCopies:
        """Returns the rest."""
        encode.write_each([(span, block) for span, block in copies if _is_on_another_gpu(span)])
        torch.cuda.set_device(0)
        return [(span, block) for span, block in copies if not _is_on_another_gpu(span)]

    def read(self, spans: list[Span]) -> list[bytes]:
        torch.cuda.set_device(0)
        return encode.read_each(spans) if any(map(_is_on_another_gpu, spans)) else super().read(spans)

    def can_launch_ahead(self) -> bool:
        return False

    def record_fence(self, is_timed: bool) -> Fence:
        self._finish_others()
        return super().record_fence(is_timed)

    def synchronize(self) -> None:
        self._finish_others()
        super().synchronize()

    def _finish_others(self) -> None:
        """No GPU can be waited for during a capture, and torch would take an unread error for a fault."""
        self._clear_error()
        torch.cuda.set_device(0)
        if self._captures.unfinished:
            self._captures.abandon()
        self._wait_for_others()
