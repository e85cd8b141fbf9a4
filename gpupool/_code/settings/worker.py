"""Which settings a worker's tasks find, and putting those in place."""

import contextlib
import pickle
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpupool._code import per_worker
from gpupool._code.settings.table import LIBRARIES
from gpupool._code.settings.watcher import watch
from gpupool._errors import summarise
from gpupool._internals import of_python
from gpupool._internals.torch_switches import INFERENCE_MODE
from gpupool._warnings import warn_without_raising


class _Kept(NamedTuple):
    """A value that this worker has set for itself."""

    value: Any
    # The caller's at the time, which it stands in for.
    instead_of: bytes | None


class WorkerSettings:
    """A setting is the caller's where that is not the default, and otherwise as this worker's set-up left it.

    Set-up is what runs only once: the initializer, a task's import, and a `per_worker` load. No library is imported
    for the sake of its settings: it gets them as its import ends.
    """

    def __init__(self) -> None:
        # As each library was when this worker had just imported it.
        self._defaults: dict[str, Any] = {}
        self._kept: dict[str, _Kept] = {}
        self._callers: dict[str, bytes] = {}
        self._ever_sent: set[str] = set()
        # What those come to, for the libraries imported so far.
        self._wanted: dict[str, Any] = {}
        # What `watch.poll` gives while that is in place.
        self.signs: tuple[Any, ...] = ()
        # True while a call is unpickled. What that imports, the caller has imported too, and its settings show it.
        self.is_loading = False
        self.is_setting_up = False
        self._take_in_libraries()
        of_python.around_imports(self._importing)
        per_worker.around_load.append(self.setting_up)

    @property
    def inference(self) -> bool:
        return bool(self._wanted.get(INFERENCE_MODE))

    def adopt(self, callers: dict[str, bytes]) -> None:
        self.signs = ()
        self._callers = callers
        self._ever_sent.update(callers)
        self._wanted.update({name: self._choose(name) for name in self._ever_sent & self._defaults.keys()})

    def apply(self) -> None:
        watch.write(self._wanted)
        if watch.poll() != self.signs:
            self._take_in_libraries()
            self.signs = watch.snapshot().signs

    def keep(self) -> None:
        """Call it after the initializer, so that what that has set stays."""
        self._keep(self._changes_from(self._wanted))

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Around code in a task that will not run again. What it sets stays, but for torch's modes."""
        if self.is_setting_up or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = watch.snapshot().values
        try:
            self.is_setting_up = True
            yield
        finally:
            self.is_setting_up = False
            self._take_in_libraries()
            before = self._wanted | before
            changes = self._changes_from(before)
            if self.is_loading:
                watch.write({name: before[name] for name in changes})
            else:
                self._keep({name: value for name, value in changes.items() if not watch.switches[name].is_mode})

    @contextlib.contextmanager
    def _importing(self, module: str) -> Iterator[None]:
        with self.setting_up():
            yield
            if module in LIBRARIES:
                self._take_in_libraries()

    def _take_in_libraries(self) -> None:
        """Give the caller's settings to those that have just been imported."""
        values = watch.snapshot().values
        if len(values) == len(self._defaults):
            return
        new = {name: value for name, value in values.items() if name not in self._defaults}
        self._defaults.update(new)
        wanted = {name: self._choose(name) for name in new}
        self._wanted.update(wanted)
        watch.write(wanted)

    def _changes_from(self, before: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in watch.snapshot().values.items() if value != before.get(name, value)}

    def _keep(self, changes: dict[str, Any]) -> None:
        for name, value in changes.items():
            self._kept[name] = _Kept(value, None if watch.switches[name].is_mode else self._callers.get(name))
            self._wanted[name] = self._choose(name)
            self.signs = ()

    def _choose(self, name: str) -> Any:
        default = self._defaults[name]
        own = self._kept.get(name, _Kept(default, None))
        pickled = self._callers.get(name)
        if pickled is None or pickled == own.instead_of:
            return own.value
        try:
            callers = pickle.loads(pickled)
        except Exception as error:
            warn_without_raising(
                f"a worker could not load the setting {name} ({summarise(error)}). Set it in the pool's initializer."
            )
            return own.value
        return own.value if callers == default else callers
