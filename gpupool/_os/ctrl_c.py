"""Delivering again a Ctrl-C that arrives during a finalizer, where Python would print it and carry on.

Some finalizers cannot help running Python code: a map that is dropped has to cancel its tasks.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from typing import Any


class _InterruptWhenFreed:
    """An interrupt that the hook sent itself would be raised inside the hook, and lost again.

    So the hook returns one of these. Python frees it once the hook's frame has gone, and that runs only a built-in.
    """

    __del__ = staticmethod(_thread.interrupt_main)


class _Hook:
    """A `sys.unraisablehook`, which leaves all but Ctrl-C to the one that was there."""

    def __init__(self, previous: Callable[[Any], object]) -> None:
        self._previous = previous

    def __call__(self, unraisable: Any) -> object:
        if unraisable.exc_type is KeyboardInterrupt and threading.current_thread() is threading.main_thread():
            return _InterruptWhenFreed()
        return self._previous(unraisable)


def survive_finalizers() -> None:
    """From now on, or until somebody replaces `sys.unraisablehook`."""
    if not isinstance(sys.unraisablehook, _Hook):
        sys.unraisablehook = _Hook(sys.unraisablehook)
