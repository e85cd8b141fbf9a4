"""Buffers that travel inside messages. Each costs more in calls than in bytes, so many are copied at once."""

import ctypes
import itertools
import pickle
from typing import cast

import torch

from gpupool._device.device import Target
from gpupool._device.nvidia import driver
from gpupool._device.nvidia.captures import Captures
from gpupool._device.nvidia.copy_streams import Copy, CopyStreams
from gpupool._device.nvidia.driver import check
from gpupool._internals import of_torch
from gpupool._internals.of_torch import has_storage_to_itself
from gpupool._serialize.layout import Span

_SCRATCH_BYTES = 4 << 20


class _Scratch:
    """Memory of the host that small buffers pass through."""

    def __init__(self) -> None:
        try:
            self._tensor = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:  # no memory can be pinned
            self._tensor = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
        self.address = self._tensor.data_ptr()
        self.view = memoryview((ctypes.c_char * _SCRATCH_BYTES).from_address(self.address)).cast("B")
        self.read_only = self.view.toreadonly()


class SmallCopies:
    """`Device` says what each method promises."""

    def __init__(self, streams: CopyStreams, captures: Captures) -> None:
        self._driver = driver.load()
        self._streams = streams
        self._captures = captures
        self._outgoing = _Scratch()
        self._scratch = _Scratch()
        # For `read_later`: its memory and how much is taken, and the copies that have yet to be queued.
        self._later = _Scratch()
        self._promised_bytes = 0
        self._promised: list[Copy] = []
        # Aliases of their sources: those that no later code can reach, with the bytes that they keep alive, and those
        # that have not been looked at.
        self._private: list[torch.Tensor] = []
        self._private_bytes = 0
        self._unchecked: list[torch.Tensor] = []

    def upload(self, targets: list[Target], pieces: list[bytes]) -> None:
        ends = list(itertools.accumulate(map(len, pieces)))
        if ends[-1] > _SCRATCH_BYTES:  # no one piece is that large
            half = len(pieces) // 2
            self.upload(targets[:half], pieces[:half])
            self.upload(targets[half:], pieces[half:])
            return
        self._streams.wait_for_uploads()
        self._outgoing.view[: ends[-1]] = b"".join(pieces)
        address = self._outgoing.address
        self._streams.upload_in_line(
            [
                (target.data_ptr(), address + end - len(piece), len(piece))
                for target, piece, end in zip(targets, pieces, ends, strict=True)
            ]
        )

    def read_one(self, tensor: torch.Tensor, address: int, nbytes: int) -> bytes:
        """One call for the copy and the wait, which costs much less than two."""
        if code := self._driver.cuMemcpyDtoH_v2(self._scratch.address, address, nbytes):
            check(code)
        return self._scratch.view[:nbytes].tobytes()

    def read(self, spans: list[Span]) -> list[bytes]:
        pieces: list[bytes] = []
        # The copies for one wait, and the index of each one's piece.
        copies: dict[int, Copy] = {}
        used = 0
        for index, span in enumerate(spans):
            if not span.on_gpu or span.nbytes > _SCRATCH_BYTES:
                pieces.append(span.read())
                continue
            if used + span.nbytes > _SCRATCH_BYTES:
                self._collect(copies, pieces)
                used = 0
            pieces.append(b"")
            copies[index] = self._scratch.address + used, span.address, span.nbytes
            used += span.nbytes
        if copies:
            self._collect(copies, pieces)
        return pieces

    def _collect(self, copies: dict[int, Copy], pieces: list[bytes]) -> None:
        self._streams.download_in_line(list(copies.values()))
        self._streams.wait_for_downloads()
        view, start = self._scratch.view, self._scratch.address
        for index, (address, _, nbytes) in copies.items():
            pieces[index] = view[address - start : address - start + nbytes].tobytes()
        copies.clear()

    def read_later(self, spans: list[Span]) -> list[bytes]:
        self._streams.go_on_after_stream(of_torch.current_stream())  # a kernel may be closing a span's gaps
        with of_torch.ignoring_subclasses():
            return [
                self.read_one_later(cast(torch.Tensor, span.owner), span.address, span.nbytes) if span.nbytes else b""
                for span in spans
            ]

    def read_one_later(self, tensor: torch.Tensor, address: int, nbytes: int) -> bytes:
        start = self._promised_bytes
        end = start + nbytes
        if end > _SCRATCH_BYTES:
            return self.read([Span(tensor, address, nbytes, True)])[0]
        self._promised_bytes = end
        self._promised.append((self._later.address + start, address, nbytes))
        self._unchecked.append(tensor.data)
        # It is pickled as the bytes that lie there by then.
        return cast(bytes, pickle.PickleBuffer(self._later.read_only[start:end]))

    def protect_reads(self) -> None:
        for tensor in self._unchecked:
            self._private_bytes += tensor.untyped_storage().nbytes()  # a small view may keep a large storage
            if self._captures.have_begun or self._private_bytes > _SCRATCH_BYTES or not has_storage_to_itself(tensor):
                self._queue_promised()
                return
        self._private += self._unchecked
        self._unchecked.clear()

    def finish_reads(self) -> None:
        self._queue_promised()
        self._streams.wait_for_downloads()
        self._promised_bytes = 0

    def _queue_promised(self) -> None:
        if self._promised:
            self._streams.download_in_line(self._promised)
        self._promised = []
        self._private.clear()
        self._private_bytes = 0
        self._unchecked.clear()
