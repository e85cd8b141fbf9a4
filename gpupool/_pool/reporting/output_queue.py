"""Output that has reached the supervisor and has yet to be shown, and whatever waits for it."""

import collections
import contextlib
import functools
from collections.abc import Callable

from gpupool._pool.errands.threads import Errand, Errands

# With more than this waiting, the worker is asked to hold its output.
_MOST_BYTES = 1 << 20
# What any message takes, beside its text.
_OVERHEAD = 512
# A result that waits counts for this share of its size, so that one large result alone holds nobody.
_SHARE_OF_RESULTS = 1 / 256


class OutputQueue:
    """One rank's output, or the pool's own warnings, shown in order by errands. It belongs to the supervisor's thread.

    A mark is a count of messages. It has been reached when that many have been shown.
    """

    def __init__(self, errands: Errands, hold: Callable[[bool], None]) -> None:
        """`hold` is told when too much is waiting, and when that is over."""
        self._errands = errands
        self._hold = hold
        self.is_full = False
        self.shown = 0
        self._received = 0
        # The mark of the last message that may be a feature's, whichever task it came during.
        self.features_mark = 0
        # What the errand that is out does not have yet, and the bytes of that and of what it has.
        self._unshown: list[Errand] = []
        self._unshown_bytes = 0.0
        self._showing_bytes = 0.0
        self._waiting: collections.defaultdict[int, list[Callable[[], None]]] = collections.defaultdict(list)
        # The mark that the errand will reach.
        self._showing = 0

    def add(self, show: Errand, nbytes: int) -> int:
        """Returns its mark."""
        self._received += 1
        self._unshown.append(show)
        self._unshown_bytes += nbytes + _OVERHEAD
        if self._showing == self.shown:
            self._show()
        self._check_size()
        return self._received

    def when_shown(self, mark: int, then: Callable[[], None], nbytes: int = 0) -> None:
        """Call `then` once `mark` has been reached. Until then it keeps `nbytes` alive."""
        if mark <= self.shown:
            then()
            return
        self._waiting[mark].append(then)
        self._showing_bytes += nbytes * _SHARE_OF_RESULTS
        self._check_size()

    def _show(self) -> None:
        self._errands.run(id(self), functools.partial(self._show_each, self._unshown))
        self._showing = self._received
        self._showing_bytes = self._unshown_bytes
        self._unshown = []
        self._unshown_bytes = 0.0

    def _show_each(self, messages: list[Errand]) -> None:
        for show in messages:
            with contextlib.suppress(BaseException):  # a broken stream or handler loses its line, and nothing else
                show()
        self._errands.come_back(self._on_shown)

    def _on_shown(self) -> None:
        self.shown = self._showing
        self._showing_bytes = 0.0
        if self._unshown:
            self._show()
        self._check_size()
        self._release()

    def _release(self) -> None:
        for mark in sorted(mark for mark in self._waiting if mark <= self.shown):
            for then in self._waiting.pop(mark, ()):
                then()

    def close(self) -> None:
        """The pool has ended, and nothing waits for output any longer. What is left is shown if it ever can be."""
        if self._unshown:
            self._show()
        self.shown = self._received
        self._release()

    def _check_size(self) -> None:
        is_full = self._unshown_bytes + self._showing_bytes > _MOST_BYTES
        if is_full != self.is_full:
            self.is_full = is_full
            self._hold(is_full)
