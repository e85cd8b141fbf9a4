"""Whether this thread may wait for a pool.

A finalizer can run on any thread at any line, and a signal handler on the main one. If it waits for a result there,
it may be holding up the very code that would bring it. Such a wait raises instead.
"""

import inspect
import sys
import threading
import traceback
import types

from gpupool._internals import of_python

# Every other thread of ours is one that results depend on. These are there to run the user's code, waits and all.
_THREADS_FOR_CALLBACKS = "gpupool-callbacks", "gpupool-joblib", "gpupool-batched"
_PACKAGES_WITH_LOCKS = "gpupool.", "concurrent.futures."


class DeadlockError(RuntimeError):
    """Raised in place of a wait that might never end. Its argument says where that was."""

    def __str__(self) -> str:
        return (
            f"cannot wait for the pool here, {self.args[0]}. In a finalizer, a signal handler or a callback, "
            "submit the work without waiting for it, or leave the wait to a thread of your own."
        )


def check_thread() -> None:
    """Raise `DeadlockError` on a thread that the pool cannot do without."""
    name = threading.current_thread().name
    if name.startswith("gpupool-") and name not in _THREADS_FOR_CALLBACKS:
        raise DeadlockError(f"on its own thread {name}")


def check_locks() -> None:
    """Raise `DeadlockError` if this thread has been stopped in code of ours that holds a lock.

    It finds each `RLock` of a module or an object that is on the stack, so taking one costs nothing extra. That is
    slow, and is for a wait that has already lasted.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGES_WITH_LOCKS):
            values = [*frame.f_globals.values(), *_attributes_of_self(frame)]
            if any(map(of_python.is_lock_held_here, values)):
                raise DeadlockError(f"in the middle of its own {frame.f_code.co_name}()")


def _attributes_of_self(frame: types.FrameType) -> list[object]:
    code = frame.f_code
    # Reading a frame's locals keeps them alive until it ends, and a generator's are results that its reader frees.
    if code.co_varnames[:1] != ("self",) or code.co_flags & inspect.CO_GENERATOR:
        return []
    return list(getattr(frame.f_locals.get("self"), "__dict__", {}).values())
