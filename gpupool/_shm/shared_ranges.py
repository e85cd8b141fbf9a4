"""Which addresses in this process show shared data, so that any view of it can travel by reference."""

import bisect
import operator
import threading
import weakref
from typing import NamedTuple

from gpupool._os import forks
from gpupool._os.memory import Segment
from gpupool._protocol.messages import WRITABLE
from gpupool._protocol.payloads import InShared
from gpupool._shm.lending import Bytes, bytes_at

# Of each buffer in a shared segment. It is what CUDA's allocator gives, and its kernels may count on.
ALIGNMENT = 256


class SharedMapping:
    """A shared segment as tensors see it. They keep it alive, and it keeps the segment.

    A read-only segment is mapped copy-on-write, so a write through it reaches nobody else.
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


class _Entry(NamedTuple):
    start: int
    mapping: "weakref.ref[SharedMapping]"


_start = operator.attrgetter("start")
# By start. The list is replaced, never changed, so that readers need no lock.
_entries: list[_Entry] = []
_lock = threading.Lock()
forks.renew_lock_in_forks(globals(), "_lock")


def _register(mapping: SharedMapping) -> None:
    global _entries
    with _lock:
        alive = [entry for entry in _entries if entry.mapping() is not None]
        bisect.insort(alive, _Entry(mapping.address, weakref.ref(mapping)), key=_start)
        _entries = alive


def find(address: int, nbytes: int) -> tuple[Segment, int] | None:
    """The segment and offset that these bytes show, if any."""
    entries = _entries
    # A mapping that has died may lie inside the range of a later one, but registering that swept it out.
    if entries and (index := bisect.bisect(entries, address, key=_start)):
        start, reference = entries[index - 1]
        mapping = reference()
        if mapping is not None and address + nbytes <= start + mapping.segment.size:
            return mapping.segment, address - start
    return None


def exist() -> bool:
    """False only if this process has no shared data."""
    return bool(_entries)


def any_made_here() -> bool:
    """Whether this process has itself called `share`, and the result is still alive."""
    mappings = [entry.mapping() for entry in _entries]
    return any(mapping is not None and mapping.segment.value_ranges for mapping in mappings)
