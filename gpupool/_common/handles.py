"""Opening a handle on the host."""

from gpupool._common import files
from gpupool._common.loans import Borrower, Bytes
from gpupool._common.messages import FILE, Handle
from gpupool._common.shared import Window


def open_handle(handle: Handle, nbytes: int, segments: Borrower, windows: dict[int, Window]) -> Bytes:
    """`windows` is one value's own, so that its writes to a snapshot end with it."""
    kind, id, offset = handle
    if kind == FILE:
        return files.open_handle(handle, nbytes)
    if id not in windows:
        windows[id] = Window(segments.segment(id))
    return windows[id].bytes(offset, nbytes)
