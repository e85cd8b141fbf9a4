"""Sending what a task prints, warns and logs to the caller, a whole line at a time, as it happens."""

import contextlib
import io
import logging
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from gpupool._code.worker.task_context import TaskContext
from gpupool._internals import of_python
from gpupool._protocol.messages import Logged, Warned
from gpupool._serialize import encode
from gpupool._serialize.pickler import PickledValue
from gpupool._worker.interrupts import Interrupts
from gpupool._worker.outbox import Outbox
from gpupool._worker.output import bars
from gpupool._worker.output.basic_config import BasicConfig, file_of
from gpupool._worker.output.lines import Lines
from gpupool._worker.output.sender import Sender

_LOG_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
# The types of handler that write to a standard stream.
_PRINTING_HANDLERS = {"StreamHandler", "RichHandler"}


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


def _move_handlers(old_stdout: object, old_stderr: object) -> None:
    """Libraries that were imported earlier, as torch is and by `preload`, have given their handlers those streams."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and handler.stream in (old_stdout, old_stderr):
                handler.setStream(sys.stdout if handler.stream is old_stdout else sys.stderr)


class OutputCapture:
    """Takes over this process's standard streams, warnings and root logger, for the rest of its life."""

    def __init__(self, outbox: Outbox, interrupts: Interrupts, get_context: Callable[[], TaskContext]) -> None:
        self.sender = sender = Sender(outbox, interrupts)
        self._warned = False
        originals = sys.stdout, sys.stderr
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(Lines(fd, sender), "utf-8", "backslashreplace", "\n", write_through=True) for fd in (1, 2)
        )
        _move_handlers(*originals)
        bars.install(sender)
        self._show_here = warnings.showwarning
        warnings.showwarning = self._warn
        # The caller's filters decide what to hide.
        for category in (DeprecationWarning, PendingDeprecationWarning):
            with contextlib.suppress(ValueError):
                warnings.filters.remove(("ignore", None, category, None, 0))  # type: ignore[attr-defined]
        self._handler = _Handler(self._log)
        self.basic_config = BasicConfig(self._handler, sender, get_context)
        self.keep()

    def keep(self) -> None:
        """What the initializer has set stays. What a task sets is undone, or it would silence all later ones."""
        self._kept = sys.stdout, sys.stderr, warnings.showwarning
        self._filters = list(warnings.filters)
        self._general_filters = [rule for rule in self._filters if not _is_specific(rule)]
        self.basic_config.keep()
        logging.root.addHandler(self._handler)

    def end_task(self) -> None:
        """End its unfinished lines, its bars, figures and log, and undo what the task has done to the output."""
        if self.sender.endings:
            self.sender.end_task()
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
        self._warned = True
        if self.sender.has_log or self.sender.is_in_fork:
            self._show_here(message, category, filename, lineno, *rest, **more)
            return
        self.sender.wait_while_held()
        kind = b""
        with contextlib.suppress(Exception):
            kind = PickledValue(category, "a warning").data
        self.sender.send(Warned(self.sender.ticket, kind, str(message), filename, lineno, _module_of(filename)))

    def _log(self, record: dict[str, Any], handled: list[tuple[str, str, str]]) -> None:
        sender = self.sender
        if sender.has_log:
            if not any(kind in _PRINTING_HANDLERS for _, kind, _ in handled):
                sender.print(True, _LOG_FORMAT.format(logging.makeLogRecord(record)) + "\n")
        elif not sender.is_in_fork:
            sender.wait_while_held()
            record["msg"] = sender.with_prefix(record["msg"])
            sender.send(Logged(sender.ticket, record, handled))
        elif not handled:
            print(record["msg"], file=sys.stderr)
