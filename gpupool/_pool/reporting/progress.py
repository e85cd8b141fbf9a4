"""A map's progress bar."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpupool._pool.reporting import worker_output


class ProgressBar:
    """A tqdm bar that counts a map's items as they finish. Any thread may update it.

    `note` and `note_total` only count. All the other methods draw, so they may wait for a stream.
    """

    def __init__(self, name: str, total: int | None, unit: str = "task") -> None:
        try:
            from tqdm.auto import tqdm
        except ImportError as error:
            raise ImportError("progress=True needs tqdm: pip install tqdm") from error
        self._counts = {"failed": 0, "retried": 0}
        # Each finished item may be the last for a long while, so with `miniters=1` tqdm considers each.
        self._bar: Any = tqdm(desc=name, total=total, unit=unit, miniters=1, postfix=self._counts)
        self._lock = threading.RLock()
        # A notebook finds the cell to draw in through a context variable.
        self._context = contextvars.copy_context()
        self._timer: threading.Timer | None = None
        self._final_total: int | None = None
        self._closed = False
        # What has been noted and not drawn: items finished, failed and retried. Its lock is never held for long.
        self._noted: tuple[int, int, int] | None = None
        self._noting = threading.RLock()
        worker_output.bars[self] = tqdm.external_write_mode

    def note(self, finished: int = 0, failed: int = 0, retried: int = 0) -> bool:
        """Returns whether `draw_noted` must be called, since no such call is due yet."""
        with self._noting:
            before = self._noted
            finished_before, failed_before, retried_before = before or (0, 0, 0)
            self._noted = finished_before + finished, failed_before + failed, retried_before + retried
        return before is None

    def note_total(self, total: int) -> None:
        """There will be no more items than these."""
        self._final_total = total

    def draw_noted(self) -> None:
        with self._drawing():
            self._bar.total = self._final_total or self._bar.total
            with self._noting:
                finished, failed, retried = self._noted or (0, 0, 0)
                self._noted = None
            if retried:
                self.count_retry(retried)
            if finished:
                self.advance(finished, failed)
            self._close_if_complete()

    def advance(self, finished: int, failed: int) -> None:
        with self._drawing() as draw:
            if self._closed:
                return
            self._counts["failed"] += failed
            if failed:
                self._bar.set_postfix(self._counts, refresh=False)
            was_drawn = draw(self._bar.update, finished)
            if not was_drawn and self._timer is None:
                # It was too soon after the last drawing, and the next item may be an hour away.
                self._timer = threading.Timer(self._bar.mininterval, self._redraw)
                self._timer.daemon = True
                self._timer.start()
            self._close_if_complete()

    def _redraw(self) -> None:
        with self._drawing() as draw:
            self._timer = None
            draw(self._bar.refresh)

    def count_retry(self, count: int = 1) -> None:
        with self._drawing() as draw:
            self._counts["retried"] += count
            draw(self._bar.set_postfix, self._counts)

    def set_total(self, total: int) -> None:
        self.note_total(total)
        self.draw_noted()

    def _close_if_complete(self) -> None:
        if self._final_total is not None and self._bar.n >= self._final_total:
            self._close()

    def close(self) -> None:
        with self._lock:
            self.draw_noted()
            self._close()

    def _close(self) -> None:
        with self._drawing() as draw:
            self._bar.total = self._final_total or self._bar.total
            self._closed = True
            worker_output.bars.pop(self, None)
            draw(self._bar.close)

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[Callable[..., Any]]:
        """Hold the lock, and yield a function that makes a call in the context that the map began in."""
        with self._lock, contextlib.suppress(Exception):  # a closed stream costs the bar, not the map
            yield self._context.copy().run
