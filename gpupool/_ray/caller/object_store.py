"""The large buffers of arguments and definitions, as objects in Ray's store instead of blocks of shared memory."""

import functools
import secrets
import threading
import weakref
from typing import Any, cast

import ray

from gpupool._ids import new_id
from gpupool._os.memory import Segment
from gpupool._protocol.payloads import BlockId
from gpupool._ray.caller.session import Session
from gpupool._ray.wire import RemoteBuffer, SharedData
from gpupool._serialize import encode
from gpupool._serialize.layout import ByReference, Span
from gpupool._shm.arena import Arena, Block
from gpupool._shm.lending import Bytes, bytes_at

# For each segment that `share` made. It is the same for every pool, so that a node holds the data once.
_shared_names: "weakref.WeakKeyDictionary[Segment, str]" = weakref.WeakKeyDictionary()


class _StoredSegment:
    """Stands in for a segment, whose one block is the whole of it."""

    # Ray keeps the object for as long as this `ObjectRef` lives.
    reference: Any

    def __init__(self) -> None:
        self.id = new_id()


class _StoredBlock:
    """An object in Ray's store, which stands in for a block."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.segment = _StoredSegment()
        self.id: BlockId = self.segment.id, 0

    @functools.cached_property
    def _bytes(self) -> Bytes:
        return cast(Bytes, self._session.get(self.segment.reference))

    @property
    def address(self) -> int:
        """For comparing a global with its last copy. It is read-only."""
        return self._bytes.ctypes.data


class ObjectStore(Arena):
    """Stands in for an arena, so that values are encoded just as on one machine. Any thread may use it."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        # Ray's reference to its copy of each segment that `share` made.
        self._shared: weakref.WeakKeyDictionary[Segment, Any] = weakref.WeakKeyDictionary()
        self._shared_lock = threading.Lock()

    def allocate(self, nbytes: int) -> Block:
        return cast(Block, _StoredBlock(self._session))

    def require(self, nbytes: int) -> None:
        """Ray spills to disk what does not fit."""

    def pack(self, value: encode.Unpacked) -> encode.OutgoingPayload:
        outgoing = encode.pack(value, self, write=self._write, by_reference=ByReference.READ_ONLY)
        for segment in outgoing.segments:
            # Now, so that a store with no room fails this call, and not the pool.
            with self._shared_lock:
                if isinstance(segment, Segment) and segment not in self._shared:
                    self._shared[segment] = self._put(bytes_at(segment.address, segment.size, segment))
        return outgoing

    def _write(self, moves: list[tuple[Span, Block]]) -> None:
        for span, block in moves:
            cast(_StoredBlock, block).segment.reference = self._put(span.on_host())

    def _put(self, data: Bytes) -> Any:
        with self._session.in_use():
            return ray.put(data)

    def remote_buffer(self, segment: Segment | _StoredSegment) -> RemoteBuffer:
        """What to tell a node about a segment of a payload that was packed here."""
        if isinstance(segment, _StoredSegment):
            return RemoteBuffer(segment.id, segment.reference, None)
        name = _shared_names.setdefault(segment, secrets.token_hex(16))
        return RemoteBuffer(segment.id, self._shared[segment], SharedData(name, segment.size))

    def close(self) -> None:
        self._shared.clear()
