"""Passing what workers print, warn and log to the caller's own streams, filters and handlers."""

import contextlib
import logging
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from gpupool._protocol.messages import Logged, Printed, Warned
from gpupool._protocol.payloads import PICKLE, Payload
from gpupool._serialize import decode

# The open progress bars, each with a context in which they are off the screen.
bars: "weakref.WeakKeyDictionary[object, Callable[[], contextlib.AbstractContextManager[Any]]]" = (
    weakref.WeakKeyDictionary()
)
# By file, as each module has one, so that the "default" filter shows a warning once for all workers.
_registries: dict[str, dict[Any, Any]] = {}


def bars_hidden() -> contextlib.AbstractContextManager[Any]:
    hide = next(iter(list(bars.values())), contextlib.nullcontext)
    return hide()


def show(message: Printed | Warned | Logged) -> None:
    with bars_hidden():
        if isinstance(message, Printed):
            _print(sys.stderr if message.is_error else sys.stdout, message.text)
            if bars:
                sys.stdout.flush()  # before the bar is drawn again, on the other stream
        elif isinstance(message, Warned):
            _warn(message)
        else:
            _log(message)


def size_of(message: Printed | Warned | Logged) -> int:
    """About how many bytes of text it has."""
    if isinstance(message, Logged):
        return sum(len(field) for field in message.record.values() if type(field) is str)
    return len(message.text)


def _print(stream: Any, text: str) -> None:
    try:
        stream.write(text)
    except UnicodeEncodeError as error:
        stream.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))


def _warn(message: Warned) -> None:
    category: Any = UserWarning
    with contextlib.suppress(Exception):
        category = decode.load(Payload(PICKLE, message.category), [])
    try:
        warning = category(message.text)
    except Exception:  # it has an `__init__` of its own
        warning = category.__new__(category, message.text)
    registry = _registries.setdefault(message.file, {})
    try:
        warnings.warn_explicit(warning, category, message.file, message.line, message.module, registry)
    except Warning:  # an "error" filter, too late to raise in the task
        _print(sys.stderr, warnings.formatwarning(message.text, category, message.file, message.line))


def _log(message: Logged) -> None:
    record = logging.makeLogRecord(message.record)
    logger: logging.Logger | None = logging.getLogger(record.name)
    assert logger is not None
    if not logger.isEnabledFor(record.levelno):
        return
    if not message.handled:
        logger.handle(record)
        return
    # A module that adds a handler when it is imported has done so in both processes.
    while logger is not None:
        for handler in logger.handlers:
            identity = logger.name, type(handler).__name__, getattr(handler, "baseFilename", "")
            if identity not in message.handled and record.levelno >= handler.level:
                handler.handle(record)
        logger = logger.parent if logger.propagate else None
