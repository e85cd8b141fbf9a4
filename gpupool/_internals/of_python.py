"""Private names of the standard library. They have run on CPython 3.10, 3.11, 3.12 and 3.14.

`_os/interruptible.py` and `_pool/future.py` also subclass `Future`, and so use its `_state`, `_result`, `_exception`,
`_condition`, `_waiters` and `_done_callbacks`.
"""

import _thread
import atexit
import copyreg
import functools
import gc
import importlib
import io
import logging
import multiprocessing
import random
import subprocess
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, _base
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

PENDING, RUNNING, CANCELLED, FINISHED = _base.PENDING, _base.RUNNING, _base.CANCELLED, _base.FINISHED
UNFINISHED = PENDING, RUNNING
# The generator behind the functions of `random`, and how to import it.
RANDOM = random._inst
RANDOM_NAME = "random", "_inst"


def slot_names(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined,no-any-return]


def newline_of(file: io.TextIOWrapper) -> str | None:
    """The `newline` that it was opened with. No attribute has that, but the file holds it."""
    position = file.tell()
    file.seek(0)  # which drops any text that it has read ahead
    held = [one for one in gc.get_referents(file) if type(one) is str and one in ("", "\n", "\r", "\r\n")]
    file.seek(position)
    return held[0] if held else None


def compressed_source(file: Any) -> tuple[Any, dict[str, Any]]:
    """The file that a `BZ2File`, `LZMAFile` or `ZstdFile` reads from, and the options that it was opened with."""
    return file._fp, file._buffer.raw._decomp_args


def interpreter_flags() -> list[str]:
    """The options that give a new interpreter this one's settings."""
    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined,no-any-return]


def fork_server_id() -> int | None:
    """The process that `multiprocessing` has started for its "forkserver" method, if any."""
    module = sys.modules.get("multiprocessing.forkserver")
    return getattr(getattr(module, "_forkserver", None), "_forkserver_pid", None)


def on_new_process_pool(note: Callable[[Any], object]) -> None:
    """Call `note` with each `ProcessPoolExecutor` that is made from now on."""
    initialize = ProcessPoolExecutor.__init__

    @functools.wraps(initialize)
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        note(self)

    ProcessPoolExecutor.__init__ = noting  # type: ignore[method-assign]


def process_pool_workers(pool: Any) -> list[int]:
    return list(pool._processes or ())


def is_lock_held_here(value: Any) -> bool:
    """Whether it is an `RLock` that this thread holds."""
    return issubclass(type(value), _thread.RLock) and value._is_owned()


@contextmanager
def released(lock: Any) -> Iterator[None]:
    """Let go of an `RLock` meanwhile, however often this thread has taken it."""
    state = lock._release_save()
    try:
        yield
    finally:
        lock._acquire_restore(state)


def before_threads_are_joined(hook: Callable[[], None]) -> None:
    """Unlike `atexit`, it runs while threads can still start, and in `multiprocessing` children too."""
    threading._register_atexit(hook)  # type: ignore[attr-defined]


def finish_as_at_exit() -> None:
    """Join the threads and run the exit handlers, for a process that will end by `os._exit`."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def fork_by_default() -> None:
    """Unlike `set_start_method`, it leaves user code free to choose another."""
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined,unused-ignore]


def forget_shown_warnings() -> None:
    warnings._filters_mutated()  # type: ignore[attr-defined]


def is_level_cached(level: int) -> bool:
    """Whether the root logger has been asked about `level` since any logger's level last changed."""
    return level in getattr(logging.root, "_cache", ())


def has_begun_import(name: str) -> bool:
    """False for a stand-in, and for a module that `importlib.util.LazyLoader` has yet to run."""
    kind = type(sys.modules.get(name))
    return issubclass(kind, types.ModuleType) and kind.__name__ != "_LazyModule"


def is_being_imported(name: str) -> bool:
    return getattr(sys.modules[name].__spec__, "_initializing", False)


def around_imports(context: Callable[[str], AbstractContextManager[object]]) -> None:
    """From now on, each module is first imported inside `context(name)`, which does not see its errors.

    It goes with the module's lock. A finder would have to wrap every loader, and its frames would be in tracebacks,
    and be blamed for modules' warnings.
    """
    bootstrap: Any = importlib._bootstrap  # type: ignore[attr-defined,unused-ignore]
    lock = bootstrap._ModuleLockManager

    class LockAndContext:
        """Takes the place of `_ModuleLockManager`."""

        def __init__(self, name: str) -> None:
            self._name = name

        def __enter__(self) -> None:
            with ExitStack() as stack:
                stack.enter_context(lock(self._name))
                if self._name not in sys.modules:
                    stack.enter_context(context(self._name))
                self._stack = stack.pop_all()

        def __exit__(self, *error: object) -> None:
            self._stack.close()

    bootstrap._ModuleLockManager = LockAndContext
