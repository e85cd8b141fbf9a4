"""Whether a worker can import a thing by its name, or must be sent its code; and how to name it either way."""

import functools
import os
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from gpupool._code import introspect

# The specs of modules that have been found on the import path.
_findable: dict[str, object] = {}


def find_spec(name: str, folders: Sequence[str] | None) -> ModuleSpec | None:
    """What a fresh import would find, whatever is in `sys.modules`. `folders` is the `__path__` of its package."""
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, folders)):
            return spec
    return None


def _is_findable(name: str) -> bool:
    """A module loaded straight from a file, as some test runners do, is in `sys.modules` but cannot be imported."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        return False
    if _findable.get(name) is spec:
        return True
    if spec.has_location and not os.path.exists(spec.origin):
        return True  # its file has gone, or is in an archive: the worker's import will tell
    parent = name.rpartition(".")[0]
    if parent and not _is_findable(parent):
        return False
    folders = getattr(sys.modules[parent], "__path__", []) if parent else None
    found = find_spec(name, folders)
    if found is None or found.origin != spec.origin:
        return False
    _findable[name] = spec
    return True


def is_importable(name: str | None) -> bool:
    module = sys.modules.get(name or "")
    if not isinstance(module, types.ModuleType) or name in ("__main__", "__mp_main__"):
        return False
    if introspect.is_library(module):
        return True
    # A module that uses a pool while it is being imported would do so again in each worker.
    return not getattr(module.__spec__, "_initializing", False) and _is_findable(name or "")


def is_library(name: str) -> bool:
    """Whether it names an installed module, which need not have been imported."""
    if name in sys.modules:
        return not introspect.is_users(name)
    spec = find_spec(name.partition(".")[0], None)
    return spec is not None and introspect.is_installed(spec.origin or "")


def under_its_name(obj: Any) -> Any:
    """What a worker would get by importing `obj`'s module and looking up its name, or None."""
    return introspect.by_its_name(obj) if is_importable(getattr(obj, "__module__", None)) else None


def describe(function: Any) -> str:
    """The name that messages call it by."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", None)
    return name if isinstance(name, str) else type(function).__qualname__
