"""Which addresses in this process show shared data, so that any view of it can travel by reference."""

import weakref
from typing import NamedTuple

from gpupool._os.finalizers import on_death
from gpupool._os.memory import Mapping, Segment, round_up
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
        _register(self._mapping, segment)

    def bytes(self, offset: int, nbytes: int) -> Bytes:
        return bytes_at(self.address + offset, nbytes, self)


def open_buffer(buffer: InShared, segment: Segment, mappings: dict[int, SharedMapping]) -> Bytes:
    """`mappings` is one value's own, by segment, so that its writes to read-only data end with it."""
    if buffer.segment not in mappings:
        mappings[buffer.segment] = SharedMapping(segment)
    return mappings[buffer.segment].bytes(buffer.offset, buffer.nbytes)


class _Entry(NamedTuple):
    start: int
    end: int
    segment: "weakref.ref[Segment]"


# A mapping is entered at each multiple of its stride that lies in it, the stride being the largest power of 16 that is
# no larger than itself. So for any address in it, the multiple below or the one above finds it.
# There is no lock, which a signal handler might find taken: each change is one call of a built-in.
_entries: dict[int, _Entry] = {}
_strides: list[int] = []
# The `id` of each live mapping of a segment that `share` made in this process.
_made_here: set[int] = set()


def _register(mapping: Mapping, segment: Segment) -> None:
    entry = _Entry(mapping.address, mapping.address + mapping.size, weakref.ref(segment))
    stride = 16 ** ((mapping.size.bit_length() - 1) // 4)
    if stride not in _strides:
        _strides.append(stride)
    for multiple in range(round_up(entry.start, stride), entry.end, stride):
        if multiple not in _entries:
            # An object's latest callback runs first, so the entry goes before the address can be mapped again.
            on_death(mapping, _entries.pop, multiple, None)
            _entries[multiple] = entry
    if segment.value_ranges:
        on_death(mapping, _made_here.discard, id(mapping))
        _made_here.add(id(mapping))


def find(address: int, nbytes: int) -> tuple[Segment, int] | None:
    """The segment and offset that these bytes show, if any."""
    if _entries:
        for stride in _strides:
            below = address - address % stride
            for entry in _entries.get(below), _entries.get(below + stride):
                if entry and entry.start <= address < entry.end and address + nbytes <= entry.end:
                    segment = entry.segment()
                    return None if segment is None else (segment, address - entry.start)
    return None


def exist() -> bool:
    """False only if this process has no shared data."""
    return bool(_entries)


def any_made_here() -> bool:
    """Whether this process has itself called `share`, and the result is still alive."""
    return bool(_made_here)
