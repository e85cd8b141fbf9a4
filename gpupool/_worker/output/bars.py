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


def _take_over(tqdm: Any, sender: Sender) -> None:
    """Every kind of bar derives from this class. One that is given a file of its own is left alone."""
    real_display = tqdm.display
    real_clear = tqdm.clear
    ids: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def stream_of(bar: Any) -> Lines | None:
        stream = getattr(getattr(bar, "fp", None), "buffer", None)
        return stream if isinstance(stream, Lines) and not sender.is_in_fork else None

    @functools.wraps(real_display)
    def display(bar: Any, msg: str | None = None, pos: int | None = None) -> Any:
        stream = stream_of(bar)
        if stream is None:
            return real_display(bar, msg, pos)
        # Only the caller knows how much room there is. A width of 0 asks for the figures alone.
        bar.dynamic_ncols = False
        bar.ncols = 0 if bar.ncols == 0 else None
        text = str(bar) if msg is None else msg
        sender.wait_while_held()
        if bar.disable:  # it is closing, and goes on to end the line if it is to be left
            sender.erase(ids.get(bar, 0))
            bar.fp.write(text)
            return False
        if bar not in ids:
            ids[bar] = new_id()
        sender.draw(ids[bar], stream.is_error, text, functools.partial(_mark_as_left, weakref.ref(bar)))
        return True

    @functools.wraps(real_clear)
    def clear(bar: Any, nolock: bool = False) -> None:
        if stream_of(bar) is None:
            real_clear(bar, nolock)

    tqdm.display = display
    tqdm.clear = clear


def _mark_as_left(reference: weakref.ref[Any]) -> None:
    """Or it would print itself again when it is collected, during some later task."""
    if (bar := reference()) is not None:
        bar.leave = False


def _draw_without_widgets(notebook: Any) -> None:
    """A widget needs the kernel's connection to the page."""
    notebook.tqdm = notebook.tqdm_notebook = notebook.std_tqdm
