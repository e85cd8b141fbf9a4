"""Taking a lock whose holder may never go on.

A signal handler or a finalizer can stop a thread that holds any lock, and wait there for another thread's work.
"""

import contextlib
import threading

_WITHOUT_LOCK = contextlib.nullcontext(False)


def unless_stuck(lock: "threading.RLock", patience: float) -> contextlib.AbstractContextManager[bool]:
    """For `with`, which then gives whether the lock is held: it is, unless it takes longer than `patience` seconds.

    The lock is only tried here, and taken by the `with` itself, which alone releases it wherever Ctrl-C strikes.
    """
    try:
        is_free = lock.acquire(timeout=patience)
    finally:
        try:  # noqa: SIM105 - `suppress` is Python code, where Ctrl-C could strike
            lock.release()
        except RuntimeError:  # it was not taken
            pass
    return lock if is_free else _WITHOUT_LOCK
