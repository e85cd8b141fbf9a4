"""Handing a stream's items to its readers. Each item goes to one, however many threads read."""

import itertools
import math
from typing import Any

from gpupool._os import interruptible

# An item's value and None, or None and what ends the stream.
Report = tuple[Any, BaseException | None]


class Reports:
    """A reader takes a number, and waits for the item that has it. So readers need no lock, and none blocks another."""

    def __init__(self) -> None:
        self._by_index: dict[int, Report] = {}
        self._indices = itertools.count()
        # Those whose readers stopped waiting.
        self._given_back: list[int] = []
        # No item from this one on will be read.
        self._end = math.inf
        self._readers = interruptible.Sleepers()

    def put(self, index: int, value: Any, error: BaseException | None) -> None:
        """The first report of an item stands."""
        if index < self._end:
            self._by_index.setdefault(index, (value, error))
            self._readers.wake()

    def next_index(self) -> int:
        try:
            return self._given_back.pop()
        except IndexError:
            return next(self._indices)

    def take(self, index: int) -> Report:
        """Wait for the item. If that raises, the item is left for the next reader."""

        def has_come() -> bool:
            return index in self._by_index or index >= self._end

        try:
            while not has_come():
                self._readers.sleep(has_come)
        except BaseException:
            self._given_back.append(index)
            raise
        return self._by_index.pop(index, None) or (None, StopIteration())

    def end_at(self, index: int) -> None:
        """Drop this item and all later ones. Their readers find that the stream has ended."""
        self._end = min(self._end, index)
        for later in list(self._by_index):
            if later >= index:
                self._by_index.pop(later, None)
        self._readers.wake()
