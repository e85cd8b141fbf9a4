"""Sending what a task prints, warns and logs to the caller, a whole line at a time, as it happens."""

import contextlib
import io
import logging
import os
import sys
import threading
import time
import types
import warnings
from collections.abc import Callable
from typing import Any

from gpupool._code.worker.task_context import TaskContext
from gpupool._internals import of_python
from gpupool._os import forks
from gpupool._protocol.messages import Logged, Printed, Warned
from gpupool._protocol.wire_format import Message
from gpupool._serialize import encode
from gpupool._serialize.pickler import PickledValue
from gpupool._worker.basic_config import BasicConfig, file_of
from gpupool._worker.interrupts import Interrupts
from gpupool._worker.outbox import Outbox

# While output is held, the flag is read again after this long.
_SECONDS_HELD = 0.002


class _Lines(io.RawIOBase):
    """Stands in for stdout or stderr, and sends whole lines.

    Its descriptor is the real one, which C code, child processes and forks write to directly.
    """

    def __init__(self, fd: int, send: Callable[[str], None], wait_while_held: Callable[[], None]) -> None:
        self._fd = fd
        self._wait_while_held = wait_while_held
        self._send = send
        self._pid = forks.pid
        self.name = f"<{'stdout' if fd == 1 else 'stderr'}>"
        # By thread: the start of a line.
        self.partial: dict[int, bytearray] = {}

    def fileno(self) -> int:
        return self._fd

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """A task that closes its output does not close the next one's."""

    def write(self, data: Any) -> int:
        if forks.pid != self._pid:
            return os.write(self._fd, data)
        self._wait_while_held()
        thread = threading.get_ident()
        text = self.partial.pop(thread, None) or bytearray()
        start = len(text)
        text += bytes(data)
        # A progress bar begins each of its lines with a carriage return.
        end = len(text) if text.startswith(b"\r") else text.rfind(b"\n", start) + 1
        if end < len(text):
            self.partial[thread] = text[end:] if end else text
        if end:
            self._send(text[:end].decode(errors="replace"))
        return len(data)

    def end_lines(self) -> None:
        while self.partial:
            _, text = self.partial.popitem()
            self._send(text.decode(errors="replace") + "\n")


class _Handler(logging.Handler):
    """On the root logger. It sends each record's fields, and the worker's own handlers that have had it."""

    def __init__(self, send: Callable[[dict[str, Any], list[tuple[str, str, str]]], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # for the message and the text of any traceback
            fields = {key: value if _is_simple(value) else repr(value) for key, value in vars(record).items()}
            fields.update(msg=record.getMessage(), args=None, exc_info=None)
        except Exception:
            self.handleError(record)
            return
        handled = []
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            others = (h for h in logger.handlers if h is not self and not isinstance(h, logging.NullHandler))
            handled += [(logger.name, type(handler).__name__, file_of(handler)) for handler in others]
            logger = logger.parent
        self._send(fields, handled)


def _is_simple(value: object, depth: int = 3) -> bool:
    if depth and isinstance(value, list | tuple | dict) and type(value) in (list, tuple, dict):
        return all(_is_simple(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value))
    return encode.is_plain(value)


def _is_specific(rule: tuple[Any, ...]) -> bool:
    """Whether a warnings filter names a message or a module, as those do that a library adds as it is imported."""
    _, message, _, module, _ = rule
    return bool(message or module)


def _module_of(file: str) -> str:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != file:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else file


class OutputCapture:
    """Takes over this process's standard streams, warnings and root logger, for the rest of its life."""

    def __init__(self, outbox: Outbox, interrupts: Interrupts, get_context: Callable[[], TaskContext]) -> None:
        self._outbox = outbox
        self._interrupts = interrupts
        self._pid = forks.pid
        self._warned = False
        self._lines = [
            _Lines(1, lambda text: self.send(Printed(interrupts.ticket, False, text)), self._wait_while_held),
            _Lines(2, lambda text: self.send(Printed(interrupts.ticket, True, text)), self._wait_while_held),
        ]
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(lines, "utf-8", "backslashreplace", "\n", write_through=True) for lines in self._lines
        )
        self._show_here = warnings.showwarning
        warnings.showwarning = self._warn
        # The caller's filters decide what to hide.
        for category in (DeprecationWarning, PendingDeprecationWarning):
            with contextlib.suppress(ValueError):
                warnings.filters.remove(("ignore", None, category, None, 0))  # type: ignore[attr-defined]
        self._handler = _Handler(self._log)
        self.basic_config = BasicConfig(self._handler, get_context)
        self.keep()

    def keep(self) -> None:
        """What the initializer has set stays. What a task sets is undone, or it would silence all later ones."""
        self._kept = sys.stdout, sys.stderr, warnings.showwarning
        self._filters = list(warnings.filters)
        self._general_filters = [rule for rule in self._filters if not _is_specific(rule)]
        self.basic_config.keep()
        logging.root.addHandler(self._handler)

    def send(self, message: Message) -> None:
        with self._interrupts.held_off():  # half a message would end the channel
            self._outbox.put(message)
            self._outbox.flush()

    def _wait_while_held(self) -> None:
        """As a write to a full pipe would: it is running time, and an interrupt ends it.

        A task that has been interrupted may print its way out.
        """
        while self._interrupts.status_page.holds_output:
            if self._interrupts.wanted and threading.current_thread() is threading.main_thread():
                return
            time.sleep(_SECONDS_HELD)

    def end_task(self) -> None:
        """Send any unfinished line, and undo what the task has done to the output."""
        out, err = self._lines
        if out.partial or err.partial:
            out.end_lines()
            err.end_lines()
        sys.stdout, sys.stderr, warnings.showwarning = self._kept
        if self.basic_config.setup is not None:
            self.basic_config.undo()
        if self._handler not in logging.root.handlers:
            logging.root.addHandler(self._handler)
        if warnings.filters != self._filters:
            self._filters = [rule for rule in warnings.filters if _is_specific(rule)]
            self._filters += [rule for rule in self._general_filters if rule not in self._filters]
            warnings.filters[:] = self._filters  # type: ignore[index]
            self._warned = True
        if self._warned:  # let the next task give the same warning
            self._warned = False
            of_python.forget_shown_warnings()

    def _warn(self, message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any, **more: Any) -> None:
        if forks.pid != self._pid:
            self._show_here(message, category, filename, lineno, *rest, **more)
            return
        self._wait_while_held()
        self._warned = True
        kind = b""
        with contextlib.suppress(Exception):
            kind = PickledValue(category, "a warning").data
        self.send(Warned(self._interrupts.ticket, kind, str(message), filename, lineno, _module_of(filename)))

    def _log(self, record: dict[str, Any], handled: list[tuple[str, str, str]]) -> None:
        if forks.pid == self._pid:
            self._wait_while_held()
            self.send(Logged(self._interrupts.ticket, record, handled))
        elif not handled:
            print(record["msg"], file=sys.stderr)
