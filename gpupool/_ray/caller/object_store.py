"""The caller's snapshots, as objects in Ray's store."""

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
from gpupool._ray.wire import RemoteBuffer
from gpupool._serialize import encode
from gpupool._serialize.layout import ByReference, Span
from gpupool._shm.arena import Arena, Block
from gpupool._shm.lending import Bytes, bytes_at

# The same for every pool, so that a node holds each snapshot once.
_names: "weakref.WeakKeyDictionary[Segment, str]" = weakref.WeakKeyDictionary()


class _StoredSegment:
    """Stands in for a segment, whose one block is the whole of it."""

    reference: Any

    def __init__(self) -> None:
        self.id = new_id()


class _Stored:
    """An object in Ray's store, which stands in for a block."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.segment = _StoredSegment()
        self.id: BlockId = self.segment.id, 0

    @functools.cached_property
    def _bytes(self) -> Bytes:
        with self._session.in_use():
            return cast(Bytes, ray.get(self.segment.reference))

    @property
    def address(self) -> int:
        return self._bytes.ctypes.data


class Store(Arena):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._snapshots: weakref.WeakKeyDictionary[Segment, Any] = weakref.WeakKeyDictionary()
        self._sharing = threading.Lock()

    def allocate(self, nbytes: int) -> Block:
        return cast(Block, _Stored(self._session))

    def require(self, nbytes: int) -> None:
        """Ray spills to disk what does not fit."""

    def pack(self, value: encode.Unpacked) -> encode.OutgoingPayload:
        packed = encode.pack(value, self, write=self._write, by_reference=ByReference.READ_ONLY)
        for segment in packed.segments:
            # Now, so that a store with no room fails this call, and not the pool.
            with self._sharing:
                if isinstance(segment, Segment) and segment not in self._snapshots:
                    self._snapshots[segment] = self._put(bytes_at(segment.address, segment.size, segment))
        return packed

    def _write(self, moves: list[tuple[Span, Block]]) -> None:
        for span, block in moves:
            cast(_Stored, block).segment.reference = self._put(span.on_host())

    def _put(self, data: Bytes) -> Any:
        with self._session.in_use():
            return ray.put(data)

    def cargo(self, segment: Segment | _StoredSegment) -> RemoteBuffer:
        if isinstance(segment, _StoredSegment):
            return RemoteBuffer(segment.id, segment.reference, None)
        name = _names.setdefault(segment, secrets.token_hex(16))
        return RemoteBuffer(segment.id, self._snapshots[segment], (name, segment.size))

    def close(self) -> None:
        self._snapshots.clear()
