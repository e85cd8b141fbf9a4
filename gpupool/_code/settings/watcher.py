"""Reading and writing this process's settings, and noticing cheaply that none has changed."""

import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpupool._code.settings.table import LIBRARIES
from gpupool._errors import summarise
from gpupool._internals import of_python
from gpupool._internals.switches import Library, Switch, probe
from gpupool._os import forks
from gpupool._warnings import warn_without_raising


@dataclass(eq=False, slots=True)
class Snapshot:
    """A thread's settings at one moment. It is equal only to itself, which is quick to tell."""

    # What `poll` gives for as long as they are in place.
    signs: tuple[Any, ...]
    values: dict[str, Any]


_NOTHING = Snapshot((), {})


def _copy_dicts(value: Any) -> Any:
    return {key: _copy_dicts(item) for key, item in value.items()} if type(value) is dict else value


def _describe(name: str) -> Library:
    try:
        return LIBRARIES[name](sys.modules[name])
    except (AttributeError, LookupError) as error:
        warn_without_raising(
            f"gpupool cannot read the settings of this version of {name} ({summarise(error)}), so they do not travel. "
            "Set them in the pool's initializer."
        )
        return Library([])


class _WatchedLibrary:
    """One module's settings, which are read again only when its probes show a change."""

    def __init__(self, library: Library) -> None:
        self.switches = library.switches
        self.probes = [*library.probes, *library.live_dicts]
        self._first_live = len(library.probes)
        self._last: Snapshot | None = None

    def snapshot(self) -> Snapshot:
        # The signs come first, so that another thread's change in the meantime is noticed the next time.
        signs = tuple(map(next, self.probes))
        last = self._last
        if last is None or signs != last.signs:
            signs = (*signs[: self._first_live], *map(_copy_dicts, signs[self._first_live :]))
            last = Snapshot(signs, {switch.name: switch.read() for switch in self.switches})
            self._last = last
        return last

    def write(self, values: Mapping[str, Any]) -> None:
        if self.snapshot().values.items() <= values.items():
            return
        self._last = None
        for switch in self.switches:
            # Read afresh, since writing one switch may move another.
            if switch.name in values and switch.read() != values[switch.name]:
                _write(switch, values[switch.name])


def _write(switch: Switch, value: Any) -> None:
    try:
        switch.write(value)
    except Exception as error:
        warn_without_raising(f"a worker could not set {switch.name} to {value!r}: {summarise(error)}")


class SettingsWatcher:
    """The settings of the table's libraries that this process has imported. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._last = _NOTHING
        # The next three are replaced and never changed, so that a thread may use them without the lock.
        self._libraries: dict[str, _WatchedLibrary] = {}
        # By name. It has at least those of every snapshot so far.
        self.switches: dict[str, Switch] = {}
        # Gives the signs of this thread's settings, which differ after any change or import. It runs for every task.
        self.poll: Callable[[], tuple[Any, ...]] = lambda: (None,)

    def snapshot(self) -> Snapshot:
        """It is the same object for as long as nothing changes."""
        last = self._last
        if self.poll() == last.signs:
            return last
        signs = [len(sys.modules)]
        is_complete = self._find_libraries()
        values = {}
        for library in self._libraries.values():
            part = library.snapshot()
            signs += part.signs
            values.update(part.values)
        last = Snapshot(tuple(signs) if is_complete else (), values)
        self._last = last
        return last

    def restore(self, snapshot: Snapshot) -> None:
        if self.poll() != snapshot.signs:
            self.write(snapshot.values)

    def write(self, values: Mapping[str, Any]) -> None:
        self._last = _NOTHING
        for library in self._libraries.values():
            library.write(values)

    def _find_libraries(self) -> bool:
        """Take in those that have been imported. Returns False if one is still being imported."""
        with self._lock:
            new = [name for name in LIBRARIES if name not in self._libraries and of_python.has_begun_import(name)]
            ready = {name: _WatchedLibrary(_describe(name)) for name in new if not of_python.is_being_imported(name)}
            if ready:
                libraries = self._libraries | ready
                probes = [one for library in libraries.values() for one in library.probes]
                self.switches = {switch.name: switch for library in libraries.values() for switch in library.switches}
                self._libraries = libraries
                self.poll = zip(probe(len, sys.modules), *probes, strict=False).__next__
            return len(ready) == len(new)


watch = SettingsWatcher()
forks.renew_lock_in_forks(vars(watch), "_lock")
