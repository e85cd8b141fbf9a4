"""Lending blocks of shared memory to another process, which uses them in place.

The owner's `Lender` holds a block from sending a payload that names it. The peer's `Borrower` makes arrays over it,
and when the last of them is freed, sends a `Release`. If the peer has forked meanwhile, that waits for the fork to end.
"""

import collections
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gpupool._os import chores, forks
from gpupool._os.memory import Segment, round_up
from gpupool._protocol.messages import Attach, Release
from gpupool._protocol.payloads import BlockId
from gpupool._shm import parallel_copy
from gpupool._shm.arena import Block
from gpupool._shm.leftovers import Leftovers

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# Smaller buffers travel in messages.
_SMALLEST_BLOCK = 64 << 10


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
        # Once the peer has ended.
        self.leftovers: Leftovers | None = None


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
    # `forks.generation` when it began, and when it was seen to have ended.
    generation: int
    ended_by: int | None = None
    # Held for its callback.
    wakeup: object


class Borrower:
    """The segments that this process has mapped of one peer's, and the blocks in them that it is using.

    One thread owns it, and calls `attach`, `adopt`, `forget`, `releases` and `close`. Any may call `segment`, `borrow`,
    `copy_out`, `decline` and `has_on_loan`, for segments that have been attached, until they are forgotten or closed.
    Arrays over the blocks may die on any thread.
    """

    def __init__(self, wake: Callable[[object], object] | None = None) -> None:
        """`wake`, a C function of one argument, is called when a loan ends."""
        self._wake = wake
        self._mapped: dict[int, _Mapped] = {}
        # Why each segment that could not be mapped was not.
        self._refused: dict[int, str] = {}
        self._loans: dict[int, _Loan] = {}
        # Loans that have ended here, by the generation of a fork that may still be reading them.
        self._waiting: dict[int, list[_Loan]] = {}
        self._waiting_lock = threading.RLock()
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
            segment.is_common = message.is_common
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
        total = 0
        for mapped in self._mapped.copy().values():
            # One call of built-ins, which no other thread can cut into.
            total += sum(itertools.islice(mapped.held.values(), nbytes // _SMALLEST_BLOCK))
            if total >= nbytes:
                return True
        return False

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
        """The messages to send for the blocks that are no longer used, here or in any fork."""
        while self.ended:
            if isinstance(loan := self.ended.popleft(), Release):
                yield loan
                continue
            reusable = loan.generation > forks.last_unmarked
            if reusable and loan.generation != forks.generation and self._waits_for_fork(loan):
                continue
            del self._loans[id(loan)]
            if reusable:
                del loan.mapped.held[loan.offset]
            yield Release((loan.mapped.id, loan.offset), reusable)

    def _waits_for_fork(self, loan: _Loan) -> bool:
        """Whether a fork that was made during the loan is alive. If so, the loan ends again when that has."""
        if loan.ended_by is None:
            loan.ended_by = forks.generation
            self._end_loans_of_ended_forks()
        fork = next((fork for fork in forks.alive() if loan.generation <= fork <= loan.ended_by), None)
        if fork is None:
            return False
        with self._waiting_lock:
            self._waiting.setdefault(fork, []).append(loan)
        chores.repeat(self._end_loans_of_ended_forks)
        return True

    def _end_loans_of_ended_forks(self) -> bool:
        """On any thread. Returns whether any loan still waits."""
        with self._waiting_lock:
            for fork in self._waiting.keys() - forks.alive():
                self.ended.extend(self._waiting.pop(fork))
                if self._wake is not None:
                    self._wake(None)
            return bool(self._waiting)

    def close(self) -> None:
        """The owner has ended. Free what is not on loan now, and each loan as it ends."""
        with self._waiting_lock:
            self._waiting.clear()
        chores.cancel(self._end_loans_of_ended_forks)
        for mapped in self._mapped.values():
            if mapped.segment.sharing:  # it lives on for as long as anyone maps it
                continue
            start = 0
            for offset, size in [*sorted(mapped.held.copy().items()), (mapped.segment.size, 0)]:
                mapped.segment.discard(start, offset - start)
                start = offset + size
        _leave_over(self._loans.copy().values())
        self._mapped = {}
        self._loans = {}
        self.ended.clear()


def _leave_over(loans: Iterable[_Loan]) -> None:
    left: set[Leftovers] = set()
    for loan in loans:
        mapped = loan.mapped
        mapped.leftovers = mapped.leftovers or Leftovers(mapped.segment)
        view = loan()
        user = (lambda: None) if view is None else weakref.ref(view)  # the loan itself would make a cycle
        mapped.leftovers.blocks[loan.offset] = mapped.held[loan.offset], user, loan.generation
        left.add(mapped.leftovers)
    for leftovers in left:
        leftovers.watch()
