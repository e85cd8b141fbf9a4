"""Lending blocks of shared memory to another process, which uses them in place.

owner:  Lender.lend ---- a payload that names the block ---->  Borrower.borrow  :peer
        Lender.take_back <------------- Release -------------  the last array over it is freed
"""

import collections
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gpupool._os import forks
from gpupool._os.memory import Segment, round_up
from gpupool._protocol.messages import Attach, Release
from gpupool._protocol.payloads import BlockId
from gpupool._shm import parallel_copy
from gpupool._shm.arena import Block

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


class View:
    """Shows NumPy the memory at an address, and keeps `owner` alive while any array over it lives."""

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}


def bytes_at(address: int, nbytes: int, owner: object) -> Bytes:
    return np.asarray(View(address, nbytes, owner))


class Lender:
    """Keeps blocks from going back to their arena until the peer has released them."""

    def __init__(self) -> None:
        self.blocks: dict[BlockId, Block] = {}

    def lend(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self.blocks[block.id] = block

    def take_back(self, release: Release) -> None:
        block = self.blocks.pop(release.block)
        if not release.reusable:
            block.mark_not_reusable()


class _Mapped:
    """A peer's segment, and the size of each block in it that we or a fork of ours still read."""

    def __init__(self, id: int, segment: Segment) -> None:
        self.id, self.segment = id, segment
        self.held: dict[int, int] = {}


class _Loan(weakref.ref[View]):
    """Ends with the last array over its block.

    Only C runs then. Python code would run on the user's thread as a finalizer, and swallow Ctrl-C.
    """

    mapped: _Mapped
    offset: int
    generation: int
    wakeup: object

    def is_reusable(self) -> bool:
        return self.generation == forks.generation


def _free_after_close(mapped: _Mapped, offset: int, generation: int) -> None:
    if generation == forks.generation:  # never so in a fork
        mapped.segment.discard(offset, mapped.held.pop(offset))


class Borrower:
    """The segments of one peer. `wake`, a C function of one argument, is called when a loan ends."""

    def __init__(self, wake: Callable[[object], object] | None = None) -> None:
        self._wake = wake
        self._mapped: dict[int, _Mapped] = {}
        self._refused: dict[int, str] = {}
        self._loans: dict[int, _Loan] = {}
        # What `releases` has yet to report.
        self.ended: collections.deque[Any] = collections.deque()

    def attach(self, message: Attach) -> None:
        """A segment that cannot be mapped fails the tasks that use it, and no others."""
        if message.fd < 0:
            self._refused[message.id] = "cannot receive shared memory: too many open files (see ulimit -n)"
            return
        try:
            segment = Segment(message.size, message.fd)
        except MemoryError as error:
            self._refused[message.id] = str(error)
        else:
            segment.sharing = message.sharing
            if not segment.sharing:
                segment.close_descriptor()
            self._mapped[message.id] = _Mapped(message.id, segment)

    def forget(self, id: int) -> Segment | None:
        self._refused.pop(id, None)
        mapped = self._mapped.pop(id, None)
        return mapped.segment if mapped else None

    def segment(self, id: int) -> Segment:
        if id in self._refused:
            raise MemoryError(self._refused[id])
        return self._mapped[id].segment

    def borrow(self, place: BlockId, nbytes: int) -> Bytes:
        """The block's bytes, in place. The owner gets it back when nothing refers to them."""
        number, offset = place
        address = self.segment(number).address + offset
        mapped = self._mapped[number]
        mapped.held[offset] = round_up(nbytes)
        view = View(address, nbytes, mapped)
        wakeup = weakref.ref(view, self._wake)  # made first, so called last
        loan = _Loan(view, self.ended.append)
        loan.mapped, loan.offset, loan.generation, loan.wakeup = mapped, offset, forks.generation, wakeup
        self._loans[id(loan)] = loan
        return np.asarray(view)

    def has_on_loan(self, count: int, nbytes: int) -> bool:
        sizes = (size for mapped in self._mapped.values() for size in mapped.held.values())
        return len(self._loans) - len(self.ended) >= count and any(
            total >= nbytes for total in itertools.accumulate(sizes)
        )

    def copy_out(self, place: BlockId, nbytes: int, address: int, owner: object) -> None:
        segment = self.segment(place[0])
        if not 0 <= place[1] <= segment.size - nbytes:
            raise ValueError("a block lies outside its segment")
        parallel_copy.copy(address, segment.address + place[1], nbytes, (segment, owner))

    def adopt(self, segments: Iterable[Segment]) -> None:
        """Read this process's own segments as if they were a peer's."""
        self._mapped.update((segment.id, _Mapped(segment.id, segment)) for segment in segments)

    def decline(self, place: BlockId) -> None:
        """Give back a block that was never borrowed."""
        self.ended.append(Release(place, place[0] in self._mapped))

    def releases(self) -> Iterator[Release]:
        while self.ended:
            if isinstance(loan := self.ended.popleft(), Release):
                yield loan
                continue
            del self._loans[id(loan)]
            if reusable := loan.is_reusable():
                del loan.mapped.held[loan.offset]
            yield Release((loan.mapped.id, loan.offset), reusable)

    def close(self) -> None:
        """The owner has ended. Free what is not on loan now, and each loan as it ends."""
        for loan in self._loans.values():
            if (view := loan()) is not None:
                weakref.finalize(view, _free_after_close, loan.mapped, loan.offset, loan.generation).atexit = False
            elif loan.is_reusable():
                del loan.mapped.held[loan.offset]
        for mapped in self._mapped.values():
            if mapped.segment.sharing:  # it lives on for as long as anyone maps it
                continue
            start = 0
            for offset, size in [*sorted(mapped.held.copy().items()), (mapped.segment.size, 0)]:
                mapped.segment.discard(start, offset - start)
                start = offset + size
        self._mapped, self._loans = {}, {}
        self.ended.clear()
