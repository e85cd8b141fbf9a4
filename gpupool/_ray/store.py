"""The caller's snapshots, as objects in Ray's store."""

import functools
import secrets
import threading
import weakref
from typing import Any, cast

import ray

from gpupool._common import codec
from gpupool._common.arena import Arena, Block
from gpupool._common.layout import Sends, Span
from gpupool._common.loans import Bytes, bytes_at
from gpupool._common.memory import Segment, new_id
from gpupool._common.messages import Place
from gpupool._ray.session import Session
from gpupool._ray.wire import Cargo

# The same for every pool, so that a node holds each snapshot once.
_names: "weakref.WeakKeyDictionary[Segment, str]" = weakref.WeakKeyDictionary()


class _Stored:
    """Stands for a block, and for a segment of which that is the whole."""

    reference: Any

    def __init__(self, session: Session) -> None:
        self._session, self.id = session, new_id()
        self.place: Place = self.id, 0

    @property
    def segment(self) -> "_Stored":
        return self

    @functools.cached_property
    def _bytes(self) -> Bytes:
        with self._session.in_use():
            return cast(Bytes, ray.get(self.reference))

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

    def pack(self, draft: codec.Pickled) -> codec.Packed:
        packed = codec.pack(draft, self, write=self._write, sends=Sends.SNAPSHOTS)
        for segment in packed.segments:
            # Now, so that a store with no room fails this call, and not the pool.
            with self._sharing:
                if isinstance(segment, Segment) and segment not in self._snapshots:
                    self._snapshots[segment] = self._put(bytes_at(segment.address, segment.size, segment))
        return packed

    def _write(self, moves: list[tuple[Span, Block]]) -> None:
        for span, block in moves:
            cast(_Stored, block).reference = self._put(span.on_host())

    def _put(self, data: Bytes) -> Any:
        with self._session.in_use():
            return ray.put(data)

    def cargo(self, segment: Segment | _Stored) -> Cargo:
        if isinstance(segment, _Stored):
            return Cargo(segment.id, segment.reference, None)
        name = _names.setdefault(segment, secrets.token_hex(16))
        return Cargo(segment.id, self._snapshots[segment], (name, segment.size))

    def close(self) -> None:
        self._snapshots.clear()
