"""What the caller sees of the modules that a call uses by name, for the worker to compare with its own import."""

import functools
import importlib.machinery
import sys
import types
from typing import Any, NamedTuple

from gpupool._common import code
from gpupool._common.codec import is_plain
from gpupool._common.digests import digest
from gpupool._common.messages import Expectation
from gpupool._parent import modules, naming

_LONGEST_STRING = 1000


class _Reach(NamedTuple):
    modules: frozenset[str]
    globals: list[tuple[dict[str, Any], str]]
    code: list[Expectation]


def _is_imported(namespace: dict[str, Any]) -> bool:
    name = namespace.get("__name__")
    return naming.is_importable(name) and code.is_users(name) and vars(sys.modules[str(name)]) is namespace


@functools.lru_cache(maxsize=256)
def _assigned_in(name: str, generation: int) -> frozenset[str]:
    """Globals that the module's own functions set, and so are meant to differ."""
    values = [v for v in list(vars(sys.modules[name]).values()) if callable(v) and getattr(v, "__module__", 0) == name]
    return frozenset(n for v in values for f in code.functions_in(v) for n in code.names_in(f.__code__).assigned)


def _reach(root: Any, by_name: bool) -> _Reach:
    """Follow the user's imported functions from `root`. If that travels by value, only through modules."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    names = {root.__module__} if by_name else set()
    functions = list(code.functions_in(root)) if by_name else [root]
    for function in functions:
        if by_name or function is not root:
            if not _is_imported(function.__globals__):
                continue
            names.add(function.__globals__["__name__"])
        for namespace, name in code.read_by(function):
            travels = function is root and not by_name and namespace is root.__globals__
            if travels or not _is_imported(namespace):
                continue
            module = namespace["__name__"]
            names.add(module)
            if name not in _assigned_in(module, modules.watch.generations.get(module, 0)):
                found[module, name] = namespace
            functions += [inner for inner in code.functions_in(namespace[name]) if inner not in functions]
    digests = []
    # Another loader, such as a test runner's, may compile the same file differently.
    loader = getattr(sys.modules.get(root.__module__), "__loader__", None)
    if by_name and type(root) is types.FunctionType and type(loader) is importlib.machinery.SourceFileLoader:
        digests = [(root.__module__, root.__qualname__, True, digest(root.__code__))]
    return _Reach(frozenset(names), [(namespace, name) for (_, name), namespace in found.items()], digests)


@functools.lru_cache(maxsize=256)
def _reach_by_name(root: Any, generations: int) -> _Reach:
    return _reach(root, by_name=True)


class Expectations:
    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.values: list[Expectation] = []

    def add_named(self, obj: Any) -> None:
        if code.is_users(obj.__module__):
            self._add(_reach_by_name(obj, max(modules.watch.generations.values(), default=0)))

    def add_by_value(self, function: types.FunctionType) -> None:
        self._add(_reach(function, by_name=False))

    def _add(self, reach: _Reach) -> None:
        self.modules |= reach.modules
        self.values += reach.code
        for namespace, name in reach.globals:
            value = namespace.get(name, reach)
            if is_plain(value) and not (isinstance(value, str | bytes | tuple) and len(value) > _LONGEST_STRING):
                self.values.append((namespace["__name__"], name, False, value))
