"""The other side of shared memory: using blocks that another process owns, and giving them back."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupool._common import forks
from gpupool._common.memory import Segment, round_up
from gpupool._common.messages import Attach, Place, Release

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


class View:
    """Shows NumPy the memory at an address, and keeps `owner` alive while any array over it lives."""

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}


def bytes_at(address: int, nbytes: int, owner: object) -> Bytes:
    return np.asarray(View(address, nbytes, owner))


class _Mapped:
    """A peer's segment, and the size of each block in it that we or a fork of ours still read."""

    def __init__(self, id: int, segment: Segment) -> None:
        self.id, self.segment = id, segment
        self.held: dict[int, int] = {}


class _Loan:
    def __init__(self, borrower: "Borrower", mapped: _Mapped, offset: int) -> None:
        self._end, self._mapped, self._offset = borrower.end_loan, mapped, offset
        self._forks, self._generation, self._pid = forks, forks.generation, forks.pid

    def __del__(self) -> None:
        if self._forks.pid == self._pid:
            self._end(self._mapped, self._offset, self._forks.generation == self._generation)


class Borrower:
    """The segments of one peer. Ended loans collect in `releases`, and `notify` hears of each."""

    def __init__(self, notify: Callable[[], None] = lambda: None) -> None:
        self.releases: collections.deque[Release] = collections.deque()
        self._notify = notify
        self._mapped: dict[int, _Mapped] = {}
        self._refused: dict[int, str] = {}
        self._closed = False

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

    def borrow(self, place: Place, nbytes: int) -> Bytes:
        """The block's bytes, in place. The owner gets it back when nothing refers to them."""
        id, offset = place
        address = self.segment(id).address + offset
        mapped = self._mapped[id]
        mapped.held[offset] = round_up(nbytes)
        return bytes_at(address, nbytes, _Loan(self, mapped, offset))

    def decline(self, place: Place) -> None:
        """Give back a block that was never borrowed."""
        self.releases.append(Release(place, place[0] in self._mapped))

    def end_loan(self, mapped: _Mapped, offset: int, reusable: bool) -> None:
        size = mapped.held.pop(offset) if reusable else 0
        if self._closed:
            mapped.segment.discard(offset, size)
        else:
            self.releases.append(Release((mapped.id, offset), reusable))
            self._notify()

    def close(self) -> None:
        """The owner has ended. Free what is not on loan now, and each loan as it ends."""
        self._closed, self._notify = True, lambda: None
        for mapped in self._mapped.values():
            if mapped.segment.sharing:  # it lives on for as long as anyone maps it
                continue
            start = 0
            for offset, size in [*sorted(mapped.held.copy().items()), (mapped.segment.size, 0)]:
                mapped.segment.discard(start, offset - start)
                start = offset + size
        self._mapped.clear()
