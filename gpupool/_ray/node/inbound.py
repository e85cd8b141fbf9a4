"""On a node: the caller's large buffers, from Ray's store into memory that a worker can map and pin."""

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

# By the caller's id of a buffer: a block with a copy of it, a segment of shared data, or why it could not be had.
LocalCopies = dict[int, Block | Segment | Exception]
# `ray.get`, for a list of references.
Fetch = Callable[[list[Any]], list[Bytes]]


def _own_segment(segment: Segment) -> Segment:
    """The worker has one set of ids for our segments and the caller's definitions, so ours are negative."""
    segment.id = -segment.id
    return segment


def _segment_id(buffer: InBlock | InShared) -> int:
    if isinstance(buffer, InShared):
        return buffer.segment
    segment_id, _ = buffer.block
    return segment_id


class Inbound:
    """Holds one worker's copies of the caller's buffers, and rewrites payloads to refer to those.

    Any thread may call `copy_in`. The rest is for one at a time.
    """

    def __init__(self, channel: Channel, node_id: str, fetch: Fetch) -> None:
        self._channel = channel
        self._node_id = node_id
        self._fetch = fetch
        self._arena = Arena(create=lambda size: _own_segment(Segment.create(size)))
        # Until the caller says to forget.
        self.held: LocalCopies = {}
        # The blocks that the worker still uses after their task, which it will release.
        self.lender = Lender()

    def copy_in(self, buffers: list[RemoteBuffer]) -> LocalCopies:
        """What cannot be had stands as its error, for the tasks that use it."""
        fetched = self._fetch_together([buffer for buffer in buffers if buffer.shared is None])
        copies: LocalCopies = {}
        for buffer in buffers:
            try:
                # Popped, so that Ray can free each as soon as it has been copied.
                copies[buffer.id] = self._copy(buffer, fetched.pop(buffer.id, None))
            except Exception as error:
                copies[buffer.id] = error.with_traceback(None)
        return copies

    def _fetch_together(self, buffers: list[RemoteBuffer]) -> dict[int, Bytes]:
        """In one request, so that a model's many tensors do not each wait for a round trip."""
        if len(buffers) < 2:
            return {}
        try:
            arrays = self._fetch([buffer.reference for buffer in buffers])
        except Exception:  # each is then fetched by itself, and has its own error
            return {}
        return {buffer.id: array for buffer, array in zip(buffers, arrays, strict=True)}

    def _copy(self, buffer: RemoteBuffer, data: Bytes | None) -> Block | Segment:
        def fetch() -> Bytes:
            (array,) = self._fetch([buffer.reference])
            return array

        if buffer.shared is not None:
            name = f"{self._node_id}-{buffer.shared.name}"
            return _own_segment(shared_cache.hold(name, buffer.shared.size, fetch))
        if data is None:
            data = fetch()
        block = self._arena.allocate(data.nbytes)
        parallel_copy.copy(block.address, data.ctypes.data, data.nbytes, (block, data))
        return block

    def local_run(self, run: Run) -> Run:
        if not self.held:
            return run
        return run._replace(items=[self.local(item) for item in run.items])

    def local(self, payload: Payload) -> Payload:
        """The payload with its buffers in this machine's copies, which the worker is told to map."""
        buffers: list[Buffer] = []
        for buffer in payload.buffers:
            if isinstance(buffer, InBlock | InShared):
                held = self.held[_segment_id(buffer)]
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
        self.held = {}
        self.lender = Lender()
        self._arena = Arena()
