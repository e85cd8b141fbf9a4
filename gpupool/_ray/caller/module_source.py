"""Finding the source of the caller's own modules, for workers that have no copy. Nothing is imported for it."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from gpupool._code import introspect
from gpupool._code.caller import importable
from gpupool._protocol.code import ModuleSource


def _spec_of(name: str, folders: list[str] | None) -> ModuleSpec | None:
    spec: ModuleSpec | None = getattr(sys.modules.get(name), "__spec__", None)
    if spec is not None:
        return spec
    package, _, last_name = name.rpartition(".")
    if folders is None or package in sys.modules:
        return importable.find_spec(name, folders)
    # Under its full name, a bare folder's spec would look for a package that only the worker has imported.
    spec = PathFinder.find_spec(last_name, folders)
    if spec is not None and spec.origin is None:
        inner = [os.path.join(folder, spec.name) for folder in folders]
        spec.submodule_search_locations = list(filter(os.path.isdir, inner))
    return spec


def find(name: str, folders: list[str] | None) -> ModuleSource | None:
    """None for what is installed or compiled, which each node must have for itself."""
    try:
        spec = _spec_of(name, folders)
        if spec is None:
            return None
        inner = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
        if spec.origin is None:  # a namespace package
            is_users = inner and not any(map(introspect.is_installed, inner))
            return ModuleSource(None, b"", inner) if is_users else None
        if introspect.is_installed(spec.origin) or not spec.origin.endswith(".py"):
            return None
        return ModuleSource(spec.origin, Path(spec.origin).read_bytes(), inner)
    except Exception:  # a finder may raise anything, and the worker will say that the module is missing
        return None
