"""On a node: the caller's large buffers, from Ray's store into memory that a worker can map and lock."""

from collections.abc import Callable
from typing import Any

from gpupool._os.memory import Segment
from gpupool._protocol.channel import Channel
from gpupool._protocol.messages import Run
from gpupool._protocol.payloads import BlockId, Buffer, InBlock, InShared, Payload
from gpupool._ray import wire
from gpupool._ray.node import shared_cache
from gpupool._ray.wire import RemoteBuffer
from gpupool._shm import parallel_copy
from gpupool._shm.arena import Arena, Block
from gpupool._shm.lending import Bytes, Lender

# By the caller's id.
Unloaded = dict[int, Block | Segment | Exception]
Fetch = Callable[[list[Any]], list[Bytes]]


def _own_segment(segment: Segment) -> Segment:
    """The worker has one set of ids for our segments and the caller's parts."""
    segment.id = -segment.id
    return segment


class Inbound:
    """Any thread may `unload`. The rest is for one at a time."""

    def __init__(self, channel: Channel, node: str, fetch: Fetch) -> None:
        self._channel, self._node, self._fetch = channel, node, fetch
        self._arena = Arena(create=lambda size: _own_segment(Segment.create(size)))
        # Until the caller says to forget.
        self.held: Unloaded = {}
        # Those that a task has kept.
        self.lender = Lender()

    def unload(self, cargo: list[RemoteBuffer]) -> Unloaded:
        """What cannot be had stands as its error, for the tasks that use it."""
        unloaded: Unloaded = {}
        plain = [one for one in cargo if one.snapshot is None]
        try:
            # In one request, so that a model's many tensors do not each wait for a round trip.
            arrays = self._fetch([one.reference for one in plain]) if len(plain) > 1 else []
        except Exception:
            arrays = []
        fetched = {one.id: array for one, array in zip(plain, arrays, strict=False)}
        del arrays
        for one in cargo:
            try:
                unloaded[one.id] = self._copy(one, fetched.pop(one.id, None))
            except Exception as error:
                unloaded[one.id] = error.with_traceback(None)
        return unloaded

    def _copy(self, cargo: RemoteBuffer, data: Bytes | None) -> Block | Segment:
        def fetch() -> Bytes:
            return self._fetch([cargo.reference])[0]

        if cargo.snapshot is not None:
            name, size = cargo.snapshot
            return _own_segment(shared_cache.hold(f"{self._node}-{name}", size, fetch))
        data = fetch() if data is None else data
        block = self._arena.allocate(data.nbytes)
        parallel_copy.copy(block.address, data.ctypes.data, data.nbytes, (block, data))
        return block

    def local_run(self, run: Run) -> Run:
        return run._replace(items=[self.local(item) for item in run.items]) if self.held else run

    def local(self, payload: Payload) -> Payload:
        """With this machine's places for the caller's."""
        buffers: list[Buffer] = []
        for buffer in payload.buffers:
            if isinstance(buffer, InBlock | InShared):
                held = self.held[buffer.block[0] if isinstance(buffer, InBlock) else buffer.segment]
                if isinstance(held, Exception):
                    return wire.failure(held)
                if isinstance(held, Block):
                    self._channel.attach(held.segment)
                    buffer = InBlock(buffer.nbytes, buffer.on_device, held.id)
                else:
                    assert isinstance(buffer, InShared)
                    self._channel.attach(held)
                    buffer = buffer._replace(segment=held.id)
            buffers.append(buffer)
        return payload._replace(buffers=tuple(buffers))

    def lend(self, borrowed: list[BlockId]) -> None:
        wanted = set(borrowed)
        self.lender.lend(held for held in self.held.values() if isinstance(held, Block) and held.id in wanted)

    def tidy(self) -> float | None:
        return self._arena.tidy()

    def close(self) -> None:
        self.held, self.lender, self._arena = {}, Lender(), Arena()
