"""tqdm's bars in a worker.

tqdm moves a cursor that it believes to be its own. Here each bar's text is sent instead, and the caller gives it a row.
"""

import functools
import weakref
from typing import Any

from gpupool._ids import new_id
from gpupool._worker.after_import import after_import
from gpupool._worker.output.lines import Lines
from gpupool._worker.output.sender import Sender


def install(sender: Sender) -> None:
    after_import("tqdm.std", lambda module: _take_over(module.tqdm, sender))
    after_import("tqdm.notebook", _draw_without_widgets)


class _Bar:
    """What we know of one of tqdm's bars. It does not keep that alive, since a bar closes when it is collected."""

    def __init__(self, theirs: Any, is_error: bool, sender: Sender) -> None:
        self._id = new_id()
        self._theirs = weakref.ref(theirs)
        self._is_error = is_error
        self._sender = sender
        self._text = ""
        # Once a task has ended without closing it: its count then, and its `leave`.
        self._left: tuple[float, Any] | None = None

    def draw(self, theirs: Any, text: str) -> None:
        if self._left is None:
            self._sender.endings[self] = self._leave
        else:
            count, leave = self._left
            if theirs.n == count:  # `tqdm.write` draws every open bar
                return
            theirs.leave = leave  # later tasks use it, so it keeps its row until it closes
        self._text = text
        self._sender.draw(self._id, self._is_error, text)

    def erase(self) -> None:
        self._sender.erase(self._id)
        self._sender.endings.pop(self, None)

    def _leave(self) -> None:
        """Its task has ended, so it becomes a line."""
        self.erase()
        self._sender.print(self._is_error, self._text + "\n")
        if (theirs := self._theirs()) is not None:
            self._left = theirs.n, theirs.leave
            theirs.leave = False  # or it would print itself again when it is collected, during some other task


def _take_over(tqdm: Any, sender: Sender) -> None:
    """Every kind of bar derives from this class. One that is given a file of its own is left alone."""
    real_display = tqdm.display
    real_clear = tqdm.clear

    def ours_for(theirs: Any) -> _Bar | None:
        stream = getattr(getattr(theirs, "fp", None), "buffer", None)
        if not isinstance(stream, Lines) or sender.is_in_fork:
            return None
        # An attribute, because the cycle collector clears weak references before it closes a bar.
        if not hasattr(theirs, "gpupool_bar"):
            theirs.gpupool_bar = _Bar(theirs, stream.is_error, sender)
        bar: _Bar = theirs.gpupool_bar
        return bar

    @functools.wraps(real_display)
    def display(theirs: Any, msg: str | None = None, pos: int | None = None) -> Any:
        bar = ours_for(theirs)
        if bar is None:
            return real_display(theirs, msg, pos)
        # Only the caller knows how much room there is. A width of 0 asks for the figures alone.
        theirs.dynamic_ncols = False
        theirs.ncols = 0 if theirs.ncols == 0 else None
        text = str(theirs) if msg is None else msg
        sender.wait_while_held()
        if theirs.disable:  # it is closing, and goes on to end the line if it is to be left
            bar.erase()
            theirs.fp.write(text)
            return False
        bar.draw(theirs, text)
        return True

    @functools.wraps(real_clear)
    def clear(theirs: Any, nolock: bool = False) -> None:
        if ours_for(theirs) is None:
            real_clear(theirs, nolock)

    tqdm.display = display
    tqdm.clear = clear


def _draw_without_widgets(notebook: Any) -> None:
    """A widget needs the kernel's connection to the page."""
    notebook.tqdm = notebook.tqdm_notebook = notebook.std_tqdm
