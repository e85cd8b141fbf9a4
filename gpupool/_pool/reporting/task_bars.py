"""The progress bars of running tasks, each in a row of its own. How depends on the stream that it is for.

A bar that has finished is no longer here: its worker erases it, and prints it as an ordinary line.
"""

import contextlib
import contextvars
import importlib.util
import sys
import threading
import time
import uuid
from typing import Any, Protocol

from gpupool import _ipython
from gpupool._os import forks
from gpupool._pool.reporting import worker_output
from gpupool._protocol.messages import SECONDS_BETWEEN_BAR_LINES, Printed, Redrawn

# Jupyter drops the output of a kernel that sends too many messages.
_SECONDS_BETWEEN_UPDATES = 0.2


class _Row(Protocol):
    """The place of one bar."""

    def draw(self, text: str) -> None: ...

    def erase(self) -> None: ...


class _TerminalRow:
    """tqdm places it, so that it keeps clear of the pool's own bars, and of the user's."""

    def __init__(self, stream: Any) -> None:
        from tqdm import tqdm

        self._bar = tqdm(file=stream, bar_format="{desc}", leave=False, dynamic_ncols=True)
        worker_output.bars[self] = tqdm.external_write_mode

    def draw(self, text: str) -> None:
        self._bar.set_description_str(text)

    def erase(self) -> None:
        del worker_output.bars[self]
        with self._bar.get_lock():
            self._bar.clear()  # `close` alone would leave the cursor in the middle of a line
            self._bar.close()


class _FileRow:
    """Nothing can be drawn over here, so a bar that lasts is printed now and then."""

    def __init__(self, is_error: bool) -> None:
        self._is_error = is_error
        self._printed_at = time.monotonic()

    def draw(self, text: str) -> None:
        if time.monotonic() >= self._printed_at + SECONDS_BETWEEN_BAR_LINES:
            self._printed_at = time.monotonic()
            worker_output.show(Printed(0, self._is_error, text + "\n"))

    def erase(self) -> None:
        pass


class _Panel:
    """One output of a notebook's cell, with a line for each bar. An output cannot be removed, so they share it."""

    def __init__(self) -> None:
        self.lines: dict[object, str] = {}
        # None while the cell does not show it.
        self.display_id: str | None = None
        self._timer: threading.Timer | None = None

    def update_soon(self) -> None:
        if self._timer is None:
            # A notebook finds the cell to draw in through a context variable.
            self._timer = threading.Timer(_SECONDS_BETWEEN_UPDATES, contextvars.copy_context().run, [self._on_timer])
            self._timer.name = "gpupool-bars"
            self._timer.daemon = True
            self._timer.start()

    def _on_timer(self) -> None:
        with _lock, contextlib.suppress(Exception):
            self._timer = None
            self.update()

    def update(self) -> None:
        data = {"text/plain": "\n".join(self.lines.values())}
        if self.display_id is not None:
            _ipython.publish(data=data, transient={"display_id": self.display_id}, update=True)
        elif self.lines:
            self.display_id = uuid.uuid4().hex
            with worker_output.bars_hidden():
                _ipython.publish(data=data, transient={"display_id": self.display_id})


class _CellRow:
    """A line of its cell's panel."""

    def __init__(self, cell: str) -> None:
        if cell not in _panels:
            for unused in [other for other, panel in _panels.items() if not panel.lines]:
                del _panels[unused]
            _panels[cell] = _Panel()
        self._panel = _panels[cell]

    def draw(self, text: str) -> None:
        self._panel.lines[self] = text
        self._panel.update_soon()

    def erase(self) -> None:
        del self._panel.lines[self]
        if self._panel.lines:
            self._panel.update_soon()
        else:  # the cell may be about to end
            self._panel.update()


# Held while any bar is drawn.
_lock = threading.RLock()
forks.renew_lock_in_forks(globals(), "_lock")
# By the id of the cell's request.
_panels: dict[str, _Panel] = {}


def _new_row(is_error: bool) -> _Row:
    stream = sys.stderr if is_error else sys.stdout
    if cell := _ipython.request_of(stream).get("msg_id"):
        return _CellRow(cell)
    if stream.isatty() and importlib.util.find_spec("tqdm"):
        return _TerminalRow(stream)
    return _FileRow(is_error)


def on_cell_cleared() -> None:
    with _lock:
        if panel := _panels.get(_ipython.request_of(sys.stdout).get("msg_id", "")):
            panel.display_id = None


class TaskBars:
    """Those of one worker process. Its methods are errands of that worker's rank."""

    def __init__(self) -> None:
        # By id: each one's row, and what it shows.
        self._bars: dict[int, tuple[_Row, Redrawn]] = {}

    def show(self, message: Redrawn) -> None:
        with _lock:
            row, _ = self._bars.pop(message.bar, (None, None))
            if message.text.strip():
                row = row or _new_row(message.is_error)
                self._bars[message.bar] = row, message
                row.draw(message.text.replace("\n", " "))
            elif row is not None:
                row.erase()

    def leave_as_lines(self) -> None:
        """The worker has ended, and these say how far it got."""
        for _, last in list(self._bars.values()):
            self.show(last._replace(text=""))
            worker_output.show(Printed(last.ticket, last.is_error, last.text + "\n"))
