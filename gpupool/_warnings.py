"""Warnings to the user, and the record of failures that nobody has read."""

import contextlib
import sys
import threading
import types
import warnings
from collections.abc import Callable

from gpupool._errors import PACKAGE, summarise

_this_thread = threading.local()


def warn(message: str) -> None:
    """Give a `RuntimeWarning` that points at the user's line. A filter that makes warnings errors will raise here."""
    frame: types.FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
        level += 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def leave_warnings_to(run_elsewhere: Callable[[Callable[[], None]], None]) -> None:
    """For a thread that may run no filter or `showwarning`: `warn_without_raising` will hand its work over."""
    _this_thread.run_elsewhere = run_elsewhere


def warn_without_raising(message: str) -> None:
    """Warn from one of gpupool's threads, where nobody could catch an exception. A warning made an error is printed."""
    if run_elsewhere := getattr(_this_thread, "run_elsewhere", None):
        run_elsewhere(lambda: warn_without_raising(message))
        return
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except Exception:
        with contextlib.suppress(Exception):
            print(f"RuntimeWarning: {message}", file=sys.stderr)


class UnreadFailures:
    """The failed tasks whose errors nobody has looked at, for a warning at shutdown.

    It keeps only text, so that it holds no exception or result alive.
    """

    def __init__(self) -> None:
        self._failures: dict[object, str] = {}

    def add(self, key: object, function: str, error: BaseException) -> None:
        first_line = summarise(error).partition("\n")[0]
        self._failures[key] = f"{function} raised {first_line}"

    def read(self, key: object) -> None:
        self._failures.pop(key, None)

    def report(self) -> None:
        failures = list(self._failures.values())
        self._failures = {}
        if failures:
            tasks = "task" if len(failures) == 1 else "tasks"
            warn(
                f"{len(failures)} gpupool {tasks} failed, and nobody read the error "
                f"before shutdown. The first: {failures[0]}"
            )
