"""What the caller sees of the modules that a call uses by name, for the worker to compare with its own import."""

import functools
import importlib.machinery
import sys
import types
from typing import Any, NamedTuple

from gpupool._code import introspect
from gpupool._code.caller import importable, reloads
from gpupool._code.fingerprint import digest
from gpupool._protocol.code import ModuleFact
from gpupool._serialize.encode import is_plain

_LONGEST_STRING = 1000


class _Reach(NamedTuple):
    modules: frozenset[str]
    globals: list[tuple[dict[str, Any], str]]
    code: list[ModuleFact]


def _is_imported(namespace: dict[str, Any]) -> bool:
    name = namespace.get("__name__")
    return importable.is_importable(name) and introspect.is_users(name) and vars(sys.modules[str(name)]) is namespace


@functools.lru_cache(maxsize=256)
def _assigned_in(name: str, generation: int) -> frozenset[str]:
    """Globals that the module's own functions set, and so are meant to differ."""
    values = [v for v in list(vars(sys.modules[name]).values()) if callable(v) and getattr(v, "__module__", 0) == name]
    return frozenset(
        n for v in values for f in introspect.functions_in(v) for n in introspect.names_in(f.__code__).assigned
    )


def _reach(root: Any, by_name: bool) -> _Reach:
    """Follow the user's imported functions from `root`. If that travels by value, only through modules."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    names = {root.__module__} if by_name else set()
    functions = list(introspect.functions_in(root)) if by_name else [root]
    for function in functions:
        if by_name or function is not root:
            if not _is_imported(function.__globals__):
                continue
            names.add(function.__globals__["__name__"])
        for namespace, name in introspect.read_by(function):
            travels = function is root and not by_name and namespace is root.__globals__
            if travels or not _is_imported(namespace):
                continue
            module = namespace["__name__"]
            names.add(module)
            if name not in _assigned_in(module, reloads.watch.generations.get(module, 0)):
                found[module, name] = namespace
            functions += [inner for inner in introspect.functions_in(namespace[name]) if inner not in functions]
    digests = []
    # Another loader, such as a test runner's, may compile the same file differently.
    loader = getattr(sys.modules.get(root.__module__), "__loader__", None)
    if by_name and type(root) is types.FunctionType and type(loader) is importlib.machinery.SourceFileLoader:
        digests = [(root.__module__, root.__qualname__, True, digest(root.__code__))]
    return _Reach(frozenset(names), [(namespace, name) for (_, name), namespace in found.items()], digests)


@functools.lru_cache(maxsize=256)
def _reach_by_name(root: Any, generations: int) -> _Reach:
    return _reach(root, by_name=True)


class ModuleFacts:
    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.values: list[ModuleFact] = []

    def add_named(self, obj: Any) -> None:
        if introspect.is_users(obj.__module__):
            self._add(_reach_by_name(obj, max(reloads.watch.generations.values(), default=0)))

    def add_by_value(self, function: types.FunctionType) -> None:
        self._add(_reach(function, by_name=False))

    def _add(self, reach: _Reach) -> None:
        self.modules |= reach.modules
        self.values += reach.code
        for namespace, name in reach.globals:
            value = namespace.get(name, reach)
            if is_plain(value) and not (isinstance(value, str | bytes | tuple) and len(value) > _LONGEST_STRING):
                self.values.append((namespace["__name__"], name, False, value))
