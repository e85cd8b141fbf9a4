"""Lending blocks of shared memory to another process, which uses them in place.

The owner's `Lender` holds a block from sending a payload that names it. The peer's `Borrower` makes arrays over it,
and when the last of them is freed, sends a `Release`.
"""

import collections
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gpupool._os import forks
from gpupool._os.finalizers import on_death
from gpupool._os.memory import Segment, round_up, system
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
        self.id = id
        self.segment = segment
        # By offset.
        self.held: dict[int, int] = {}


def segment_of(array: Any) -> Segment | None:
    """The segment that an array lies in, if it is over a borrowed block."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array.owner.segment if isinstance(array, View) and isinstance(array.owner, _Mapped) else None


class _Loan(weakref.ref[View]):
    """A borrowed block. The loan ends with the last array over it.

    Only C runs then. Python code would run on the user's thread as a finalizer, and swallow Ctrl-C.
    """

    mapped: _Mapped
    offset: int
    # `forks.generation` when it began.
    generation: int
    # Held for its callback.
    wakeup: object

    def is_reusable(self) -> bool:
        """False if a fork was made meanwhile, which may still be reading the block."""
        return self.generation == forks.generation


def _free_on_death(view: View, loan: _Loan) -> None:
    """The view keeps the segment mapped until its callbacks have run."""
    discard = system.discarding(loan.mapped.segment.address + loan.offset, loan.mapped.held[loan.offset])
    with forks.lock:
        if loan.is_reusable():
            on_death(view, discard, pending=forks.until_next_fork)


class Borrower:
    """The segments that this process has mapped of one peer's, and the blocks in them that it is using."""

    def __init__(self, wake: Callable[[object], object] | None = None) -> None:
        """`wake`, a C function of one argument, is called when a loan ends."""
        self._wake = wake
        self._mapped: dict[int, _Mapped] = {}
        # Why each segment that could not be mapped was not.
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

    def borrow(self, block: BlockId, nbytes: int) -> Bytes:
        """The block's bytes, in place. The owner gets it back when nothing refers to them."""
        segment_id, offset = block
        address = self.segment(segment_id).address + offset
        mapped = self._mapped[segment_id]
        mapped.held[offset] = round_up(nbytes)
        view = View(address, nbytes, mapped)
        wakeup = weakref.ref(view, self._wake)  # made first, so called last
        loan = _Loan(view, self.ended.append)
        loan.mapped = mapped
        loan.offset = offset
        loan.generation = forks.generation
        loan.wakeup = wakeup
        self._loans[id(loan)] = loan
        return np.asarray(view)

    def has_on_loan(self, count: int, nbytes: int) -> bool:
        """Whether at least `count` blocks are borrowed, and at least `nbytes` in all."""
        if len(self._loans) - len(self.ended) < count:
            return False
        sizes = (size for mapped in self._mapped.values() for size in mapped.held.values())
        return any(total >= nbytes for total in itertools.accumulate(sizes))

    def copy_out(self, block: BlockId, nbytes: int, address: int, owner: object) -> None:
        """Copy a block to `address`, which `owner` keeps valid, without borrowing it."""
        segment_id, offset = block
        segment = self.segment(segment_id)
        if not 0 <= offset <= segment.size - nbytes:
            raise ValueError("a block lies outside its segment")
        parallel_copy.copy(address, segment.address + offset, nbytes, (segment, owner))

    def adopt(self, segments: Iterable[Segment]) -> None:
        """Read this process's own segments as if they were a peer's."""
        self._mapped.update((segment.id, _Mapped(segment.id, segment)) for segment in segments)

    def decline(self, block: BlockId) -> None:
        """Give back a block that was never borrowed."""
        segment_id, _ = block
        self.ended.append(Release(block, reusable=segment_id in self._mapped))

    def releases(self) -> Iterator[Release]:
        """The messages to send for the blocks that are no longer used."""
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
                _free_on_death(view, loan)
            elif loan.is_reusable():
                del loan.mapped.held[loan.offset]
        for mapped in self._mapped.values():
            if mapped.segment.sharing:  # it lives on for as long as anyone maps it
                continue
            start = 0
            for offset, size in [*sorted(mapped.held.copy().items()), (mapped.segment.size, 0)]:
                mapped.segment.discard(start, offset - start)
                start = offset + size
        self._mapped = {}
        self._loans = {}
        self.ended.clear()
