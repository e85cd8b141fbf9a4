"""Reading and writing this process's settings, and noticing cheaply that none has changed."""

import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpupool._code.settings.table import LIBRARIES
from gpupool._errors import summarise
from gpupool._internals import of_python
from gpupool._internals.switches import Library, Switch, probe
from gpupool._os import forks
from gpupool._warnings import warn_without_raising


class Snapshot(NamedTuple):
    """A thread's settings at one moment."""

    # What `poll` gives for as long as they are in place.
    signs: tuple[Any, ...]
    values: dict[str, Any]


_NOTHING = Snapshot((), {})


class _Table(NamedTuple):
    """The libraries found so far, joined. It is replaced whole, so that no thread sees half of a change."""

    switches: dict[str, Switch]
    poll: Callable[[], tuple[Any, ...]]
    # Where the live dicts begin among the signs.
    first_live: int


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


class SettingsWatcher:
    """The settings of the table's libraries that this process has imported. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._libraries: dict[str, Library] = {}
        self._table = _Table({}, lambda: (None,), 0)
        self._last = _NOTHING
        # Gives the signs of this thread's settings, which differ after any change or import. It runs for every task.
        self.poll = self._table.poll

    @property
    def switches(self) -> dict[str, Switch]:
        """By name, in the order of writing. It has at least those of every snapshot so far."""
        return self._table.switches

    def snapshot(self) -> Snapshot:
        """It is the same object for as long as nothing changes."""
        last = self._last
        if self.poll() == last.signs:
            return last
        module_count = len(sys.modules)
        is_complete = self._find_libraries()
        switches, poll, first_live = self._table
        # The signs come first, so that another thread's change in the meantime is noticed the next time.
        signs = poll()
        signs = (module_count, *signs[1:first_live], *map(_copy_dicts, signs[first_live:]))
        values = {name: switch.read() for name, switch in switches.items()}
        snapshot = Snapshot(signs if is_complete else (), values)
        self._last = snapshot
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        if self.poll() != snapshot.signs:
            self.write(snapshot.values)

    def write(self, values: Mapping[str, Any]) -> None:
        for name, switch in self.switches.items():
            if name in values and switch.read() != values[name]:
                self._last = _NOTHING
                try:
                    switch.write(values[name])
                except Exception as error:
                    warn_without_raising(f"a worker could not set {name} to {values[name]!r}: {summarise(error)}")

    def _find_libraries(self) -> bool:
        """Take in those that have been imported. Returns False if one is still being imported."""
        with self._lock:
            new = [name for name in LIBRARIES if name not in self._libraries and of_python.has_begun_import(name)]
            ready = [name for name in new if not of_python.is_being_imported(name)]
            if ready:
                self._libraries.update({name: _describe(name) for name in ready})
                self._join(list(self._libraries.values()))
            return ready == new

    def _join(self, libraries: list[Library]) -> None:
        switches = {switch.name: switch for library in libraries for switch in library.switches}
        probes = [probe(len, sys.modules), *[one for library in libraries for one in library.probes]]
        live_dicts = [one for library in libraries for one in library.live_dicts]
        self._table = _Table(switches, zip(*probes, *live_dicts, strict=False).__next__, len(probes))
        self.poll = self._table.poll


watch = SettingsWatcher()
forks.renew_lock_in_forks(vars(watch), "_lock")
