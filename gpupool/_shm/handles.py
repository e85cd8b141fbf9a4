"""Opening a handle on the host."""

from gpupool._protocol.messages import FILE, Handle
from gpupool._shm import memmap
from gpupool._shm.lending import Borrower, Bytes
from gpupool._shm.shared_ranges import SharedMapping


def open_handle(handle: Handle, nbytes: int, segments: Borrower, windows: dict[int, SharedMapping]) -> Bytes:
    """`windows` is one value's own, so that its writes to a snapshot end with it."""
    kind, id, offset = handle
    if kind == FILE:
        return memmap.open_handle(handle, nbytes)
    if id not in windows:
        windows[id] = SharedMapping(segments.segment(id))
    return windows[id].bytes(offset, nbytes)
