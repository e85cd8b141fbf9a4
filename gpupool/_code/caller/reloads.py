"""The user's own modules, which workers import for themselves: which have been reloaded, and which edited.

Each reload gives its module a new *generation*. Those travel in the task context, and a worker reloads a module whose
generation is newer than the last that it saw. An edit with no reload only gets a warning.
"""

import itertools
import os
import sys
import threading
import time
import types
from collections.abc import Iterable
from typing import NamedTuple

from gpupool import _ipython as ipython
from gpupool._code import introspect
from gpupool._os import forks
from gpupool._os.locks import unless_stuck
from gpupool._warnings import warn

# Files that a call does not name are checked this often, and in each new cell.
_SECONDS_BETWEEN_CHECKS = 0.1
_PATIENCE_SECONDS = 1.0


class _FileState(NamedTuple):
    modified_ns: int
    size: int


def _state_of(file: str) -> _FileState | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return _FileState(status.st_mtime_ns, status.st_size)


def _object_ids(module: types.ModuleType) -> list[int]:
    """Of its globals, its classes' members and its functions' code. IPython's autoreload changes some of them."""
    values = [value for name, value in list(vars(module).items()) if not name.startswith("__")]
    ids = list(map(id, values))
    for value in values:
        if introspect.home_module(value) != module.__name__:
            continue
        if isinstance(value, type):
            ids += map(id, vars(value).values())
        for function in introspect.functions_in(value):
            ids += id(function.__code__), id(function.__defaults__)
    return ids


def _autoreload_is_on() -> bool:
    return "IPython.extensions.autoreload" in sys.modules


class _WatchedModule:
    """A module of the user's, as it was when first seen or last reloaded."""

    def __init__(self, module: types.ModuleType, file: str) -> None:
        self.module = module
        # `importlib.reload` keeps the module, and replaces this.
        self.spec = module.__spec__
        self.file = file
        self.file_state = _state_of(file)
        # The last edit that `check_files` has dealt with.
        self.reported_state = self.file_state
        self._object_ids = _object_ids(module) if ipython.shell() else []

    def was_autoreloaded(self) -> bool:
        return _state_of(self.file) != self.file_state and _object_ids(self.module) != self._object_ids

    def imports_from(self, name: str) -> bool:
        values = list(vars(self.module).values())
        return name in map(introspect.home_module, values)


class ModuleWatcher:
    """Watches all the user's modules in this process. Any thread may use it."""

    def __init__(self) -> None:
        # For each module that has been reloaded, a number that grows with every reload of any. The dict is replaced
        # and never changed, so that whoever holds an old one can compare the two.
        self.generations: dict[str, int] = {}
        self._next_generation = itertools.count(1).__next__
        self._lock = threading.RLock()
        self._watched: dict[str, _WatchedModule] = {}
        # Every module met so far, libraries too.
        self._seen: set[str] = set()
        # The length and last key of `sys.modules`: a cheap sign that something has been imported.
        self._newest = 0, ""
        self._next_check = 0.0
        self._cell = 0
        self._began_ns = time.time_ns()

    def refresh(self) -> None:
        """Bring `generations` up to date. It runs at every call, so what is slow is done only now and then."""
        with unless_stuck(self._lock, _PATIENCE_SECONDS):
            loaded = sys.modules
            now = time.perf_counter()
            is_due = now > self._next_check or self._cell != ipython.cell
            newest = len(loaded), next(reversed(loaded))
            if is_due or newest != self._newest:
                self._find_new()
                self._newest = newest
            reloaded = []
            for name, old in self._watched.copy().items():
                module = loaded.get(name, old.module)
                if module is not old.module or module.__spec__ is not old.spec:
                    reloaded.append(name)
            if reloaded:
                # A reload moves its module to the end, so this is the order of the reloads.
                self._note_reloads([name for name in list(loaded) if name in reloaded])
            if is_due:
                self._next_check = now + _SECONDS_BETWEEN_CHECKS
                self._cell = ipython.cell
                if _autoreload_is_on():
                    self._note_reloads([name for name, old in self._watched.copy().items() if old.was_autoreloaded()])

    def check_files(self, names: Iterable[str]) -> None:
        """Warn, once for each edit, about a module that the caller has not reloaded."""
        for name in names:
            old = self._watched.get(name)
            if old is None:
                continue
            state = _state_of(old.file)
            if state in (old.file_state, old.reported_state, None):
                continue
            old.reported_state = state
            if not _autoreload_is_on():
                warn(
                    f"{old.file} has changed since it was imported, and workers may run either version. "
                    f"Call importlib.reload({name}) to have them all run the new one."
                )

    def _find_new(self) -> None:
        for name in set(list(sys.modules)) - self._seen:  # noqa: C414 - a copy, while other threads import
            self._watch(name)
            new = self._watched.get(name)
            # A task may have imported an older version of it before the caller ever did.
            if new and new.file_state and new.file_state.modified_ns > self._began_ns:
                self._advance_generation(name)
            self._seen.add(name)

    def _watch(self, name: str) -> None:
        """Record the module as it is now, if it is the user's."""
        module = sys.modules.get(name)
        if type(module) is types.ModuleType and name not in ("__main__", "__mp_main__"):
            file = vars(module).get("__file__")
            if isinstance(file, str) and not introspect.is_library(module):
                self._watched[name] = _WatchedModule(module, file)
                return
        self._watched.pop(name, None)

    def _note_reloads(self, names: list[str]) -> None:
        for name in names:  # it grows meanwhile
            self._advance_generation(name)  # first, so that Ctrl-C cannot hide the reload
            self._watch(name)
            if _autoreload_is_on():
                # Here it has also updated what other modules imported from this one.
                watched = self._watched.copy()
                names += [other for other, old in watched.items() if other not in names and old.imports_from(name)]

    def _advance_generation(self, name: str) -> None:
        self.generations = {**self.generations, name: self._next_generation()}


watch = ModuleWatcher()
forks.renew_lock_in_forks(vars(watch), "_lock")
