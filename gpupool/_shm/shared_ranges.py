"""Which addresses in this process show shared data, so that any view of it can travel as a handle."""

import bisect
import threading
import weakref

from gpupool._os import forks
from gpupool._os.memory import Segment
from gpupool._protocol.messages import WRITABLE
from gpupool._protocol.payloads import InShared
from gpupool._shm.lending import Bytes, bytes_at

# Of each buffer in a shared segment. It is what CUDA's allocator gives, and its kernels may count on.
ALIGNMENT = 256


class SharedMapping:
    """A shared segment as tensors see it. They keep it alive, and it keeps the segment.

    A snapshot's window is copy-on-write, so a write through it reaches nobody else.
    """

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self._mapping = segment if segment.sharing == WRITABLE else segment.private_view()
        self.address = self._mapping.address
        _register(self)

    def bytes(self, offset: int, nbytes: int) -> Bytes:
        return bytes_at(self.address + offset, nbytes, self)


def open_buffer(buffer: InShared, segment: Segment, mappings: dict[int, SharedMapping]) -> Bytes:
    """`mappings` is one value's own, by segment, so that its writes to read-only data end with it."""
    if buffer.segment not in mappings:
        mappings[buffer.segment] = SharedMapping(segment)
    return mappings[buffer.segment].bytes(buffer.offset, buffer.nbytes)


# By start. The list is replaced, never changed, so that readers need no lock.
_windows: list[tuple[int, "weakref.ref[SharedMapping]"]] = []
_lock = threading.Lock()
forks.renew_lock_in_forks(globals(), "_lock")


def _register(window: SharedMapping) -> None:
    global _windows
    with _lock:
        alive = [entry for entry in _windows if entry[1]() is not None]
        alive.insert(bisect.bisect(alive, window.address, key=_start), (window.address, weakref.ref(window)))
        _windows = alive


def _start(entry: tuple[int, object]) -> int:
    return entry[0]


def find(address: int, nbytes: int) -> tuple[Segment, int] | None:
    """The segment and offset that these bytes show, if any."""
    windows = _windows
    # A window that has died may lie inside the range of a later one, but registering that swept it out.
    if windows and (index := bisect.bisect(windows, address, key=_start)):
        start, reference = windows[index - 1]
        if (window := reference()) is not None and address + nbytes <= start + window.segment.size:
            return window.segment, address - start
    return None


def exist() -> bool:
    return bool(_windows)


def any_made_here() -> bool:
    return any((window := reference()) is not None and window.segment.value_ranges for _, reference in _windows)
