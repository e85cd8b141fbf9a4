"""A map's progress bar."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpupool._pool.reporting import worker_output


class ProgressBar:
    """A tqdm bar that counts a map's items as they finish. Any thread may update it.

    `note` only counts. `draw` and `close` may wait for a stream.
    """

    def __init__(self, name: str, total: int | None, unit: str = "task") -> None:
        try:
            from tqdm.auto import tqdm
        except ImportError as error:
            raise ImportError("progress=True needs tqdm: pip install tqdm") from error
        # What has been noted, under a lock that is never held for long.
        self._noting = threading.RLock()
        self._finished = self._failed = self._retried = 0
        self._final_total: int | None = None
        self._is_draw_due = False
        # What is drawn. Each finished item may be the last for a long while, so with `miniters=1` tqdm considers each.
        self._lock = threading.RLock()
        self._bar: Any = tqdm(desc=name, total=total, unit=unit, miniters=1, postfix=self._postfix())
        # A notebook finds the cell to draw in through a context variable.
        self._context = contextvars.copy_context()
        self._timer: threading.Timer | None = None
        self._is_closed = False
        worker_output.bars[self] = tqdm.external_write_mode

    def note(self, *, finished: int = 0, failed: int = 0, retried: int = 0, total: int | None = None) -> bool:
        """Add to the counts. With a `total`, there will be no more items than that.

        Returns whether `draw` must be called, since no such call is due yet.
        """
        with self._noting:
            self._finished += finished
            self._failed += failed
            self._retried += retried
            if total is not None:
                self._final_total = total
            was_due, self._is_draw_due = self._is_draw_due, True
        return not was_due

    def draw(self) -> None:
        """Show what has been noted. The bar closes with its last item."""
        with self._drawing() as call:
            with self._noting:
                self._is_draw_due = False
                finished, total, postfix = self._finished, self._final_total, self._postfix()
            if self._is_closed:
                return
            if total is not None:
                self._bar.total = total
            self._bar.set_postfix(postfix, refresh=False)
            was_drawn = call(self._bar.update, finished - self._bar.n)
            if total is not None and finished >= total:
                self._end()
            elif not was_drawn and self._timer is None:
                # It was too soon after the last drawing, and the next item may be an hour away.
                self._timer = threading.Timer(self._bar.mininterval, self._redraw)
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        with self._lock:
            self.draw()
            self._end()

    def _postfix(self) -> dict[str, int]:
        return {"failed": self._failed, "retried": self._retried}

    def _redraw(self) -> None:
        with self._drawing() as call:
            self._timer = None
            call(self._bar.refresh)

    def _end(self) -> None:
        with self._drawing() as call:
            self._is_closed = True
            worker_output.bars.pop(self, None)
            call(self._close_above_others)

    def _close_above_others(self) -> None:
        with worker_output.bars_hidden():
            self._bar.close()

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[Callable[..., Any]]:
        """Hold the lock, and yield a function that makes a call in the context that the map began in."""
        with self._lock, contextlib.suppress(Exception):  # a closed stream costs the bar, not the map
            yield self._context.copy().run
