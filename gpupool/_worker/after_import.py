"""Adapting a library to a worker at the moment that a task imports it, so that no other task pays for the import."""

import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any

Adapter = Callable[[Any], None]


def after_import(name: str, adapt: Adapter) -> None:
    """Call `adapt` with that module: now if it has been imported, and otherwise before its importer sees it."""
    if name in sys.modules:
        adapt(sys.modules[name])
        return
    _finder.adapters[name] = adapt
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """Finds nothing itself. It wraps the loader that another finder gives."""

    def __init__(self) -> None:
        self.adapters: dict[str, Adapter] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        # It is out meanwhile, since a finder like this one would ask us in its turn.
        adapt = self.adapters.pop(name, None)
        if adapt is None:
            return None
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
        finally:
            self.adapters[name] = adapt
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, adapt)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's own loader until the module runs."""

    def __init__(self, real: Any, adapt: Adapter) -> None:
        self._real = real
        self._adapt = adapt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        self._adapt(module)


_finder = _Finder()
