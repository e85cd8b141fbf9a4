"""Keeping this worker's imports of the user's modules in step with the caller's."""

import importlib
import sys
import types
from collections.abc import Callable

from gpupool._code import per_worker


class Reloader:
    """Reloads each module that the caller has reloaded, in the order that the caller did."""

    def __init__(self, on_lost: Callable[[types.ModuleType], None]) -> None:
        """`on_lost` is told of a module that failed to reload, and so has been taken out of `sys.modules`."""
        self._on_lost = on_lost
        self._generations: dict[str, int] = {}

    def catch_up(self, generations: dict[str, int]) -> None:
        """`generations` is the caller's. A module that has not been imported here needs no reload."""
        for name in sorted(generations, key=generations.__getitem__):
            if generations[name] > self._generations.get(name, 0):
                self._generations[name] = generations[name]
                if module := sys.modules.get(name):
                    self._reload(name, module)

    def _reload(self, name: str, module: types.ModuleType) -> None:
        per_worker.reloaded.append(name)
        try:
            importlib.reload(module)
        except BaseException as error:
            # The tasks that use it then import it again and get the error. The others go on.
            sys.modules.pop(name, None)
            self._on_lost(module)
            if isinstance(error, KeyboardInterrupt):
                raise
