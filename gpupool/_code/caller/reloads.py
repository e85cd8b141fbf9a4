"""The user's own modules, which workers import for themselves: which have been reloaded, and which edited."""

import itertools
import os
import sys
import threading
import time
import types
from collections.abc import Iterable

from gpupool import _ipython as ipython
from gpupool._code import introspect
from gpupool._os import forks
from gpupool._warnings import warn

# Files that a call does not name are looked at this often, and in each new cell.
_SECONDS_BETWEEN_LOOKS = 0.1


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _outline(module: types.ModuleType) -> list[int]:
    """Changes when IPython's autoreload patches the module in place."""
    values = [value for name, value in list(vars(module).items()) if not name.startswith("__")]
    own = [value for value in values if _origin(value) == module.__name__]
    members = [member for value in own if isinstance(value, type) for member in vars(value).values()]
    functions = [function for value in own for function in introspect.functions_in(value)]
    return [*map(id, values + members), *(id(part) for f in functions for part in (f.__code__, f.__defaults__))]


def _origin(value: object) -> str | None:
    return getattr(value, "__module__", None) if callable(value) else None


class _Watched:
    def __init__(self, module: types.ModuleType, file: str) -> None:
        self.module, self.spec, self.file = module, module.__spec__, file
        self.stamp = self.reported = _stamp(file)
        self.outline = _outline(module) if ipython.shell() else []


class Modules:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watched: dict[str, _Watched] = {}
        self._sorted: set[str] = set()
        self._newest, self._next_look, self._cell = (0, ""), 0.0, 0
        self._began = time.time_ns()
        self._serial = itertools.count(1).__next__
        # For each module that has been reloaded, a number that grows with every reload of any.
        self.generations: dict[str, int] = {}

    def refresh(self) -> None:
        with self._lock:
            loaded, now = sys.modules, time.perf_counter()
            due = now > self._next_look or self._cell != ipython.cell
            newest = len(loaded), next(reversed(loaded))
            if due or newest != self._newest:
                self._newest = newest
                self._find_new()
            if reloaded := [
                name
                for name, old in self._watched.items()
                if (module := loaded.get(name, old.module)) is not old.module or module.__spec__ is not old.spec
            ]:
                # A reload moves its module to the end, so this is the order of the reloads.
                self._advance([name for name in list(loaded) if name in reloaded])
            if due:
                self._next_look, self._cell = now + _SECONDS_BETWEEN_LOOKS, ipython.cell
                if _autoreload_is_on():
                    self._advance([name for name, old in self._watched.items() if self._was_patched(old)])

    def check_files(self, names: Iterable[str]) -> None:
        """Warn, once for each edit, about a module that the caller has not reloaded."""
        for name in names:
            old = self._watched.get(name)
            if old is not None and (stamp := _stamp(old.file)) not in (old.stamp, old.reported, None):
                old.reported = stamp
                if not _autoreload_is_on():
                    warn(
                        f"{old.file} has changed since it was imported, and workers may run either version. "
                        f"Call importlib.reload({name}) to have them all run the new one."
                    )

    def _find_new(self) -> None:
        for name in set(list(sys.modules)) - self._sorted:  # noqa: C414 - a copy, while other threads import
            self._sorted.add(name)
            self._watch(name)
            # A task may have imported an older version of it before the caller ever did.
            if (new := self._watched.get(name)) and new.stamp and new.stamp[0] > self._began:
                self.generations = {**self.generations, name: self._serial()}

    def _watch(self, name: str) -> None:
        module = sys.modules.get(name)
        self._watched.pop(name, None)
        if type(module) is types.ModuleType and name not in ("__main__", "__mp_main__"):
            file = vars(module).get("__file__")
            if isinstance(file, str) and not introspect.is_library(module):
                self._watched[name] = _Watched(module, file)

    @staticmethod
    def _was_patched(old: _Watched) -> bool:
        return _stamp(old.file) != old.stamp and _outline(old.module) != old.outline

    def _advance(self, names: list[str]) -> None:
        for name in names:
            self._watch(name)
            self.generations = {**self.generations, name: self._serial()}
            if _autoreload_is_on():
                # Here it has also updated what other modules imported from this one.
                names += [
                    other
                    for other, old in self._watched.items()
                    if other not in names and name in map(_origin, list(vars(old.module).values()))
                ]


def _autoreload_is_on() -> bool:
    return "IPython.extensions.autoreload" in sys.modules


watch = Modules()
forks.renew_lock_in_forks(vars(watch), "_lock")
