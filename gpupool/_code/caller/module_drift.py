"""The caller's half of the module drift check, which warns if a worker's import differs from the caller's.

A function that travels by name runs with the worker's own import of its module, which knows nothing of what the caller
has assigned there. So a call carries facts for the worker to compare: the simple values that it can read in the
user's modules, and a digest of the function's code.
"""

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

_LONGEST_VALUE = 1000
_ABSENT = object()


class _Reach(NamedTuple):
    """What a function or class can reach in the user's modules. It has no values, so it holds until a reload."""

    modules: frozenset[str]
    # Each global's dict, and its name there.
    globals: list[tuple[dict[str, Any], str]]
    code_facts: list[ModuleFact]


def _is_imported(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a module of the user's that a worker imports for itself."""
    name = namespace.get("__name__")
    return importable.is_importable(name) and introspect.is_users(name) and vars(sys.modules[str(name)]) is namespace


@functools.lru_cache(maxsize=256)
def _assigned_in(module: str, generation: int) -> frozenset[str]:
    """Globals that the module's own functions set, and so are meant to differ. `generation` only keys the cache."""
    assigned: set[str] = set()
    for value in list(vars(sys.modules[module]).values()):
        if introspect.home_module(value) == module:
            for function in introspect.functions_in(value):
                assigned |= introspect.names_in(function.__code__).assigned
    return frozenset(assigned)


def _code_facts(root: Any) -> list[ModuleFact]:
    # Another loader, such as a test runner's, may compile the same file differently.
    loader = getattr(sys.modules.get(root.__module__), "__loader__", None)
    if type(root) is not types.FunctionType or type(loader) is not importlib.machinery.SourceFileLoader:
        return []
    is_code = True
    return [(root.__module__, root.__qualname__, is_code, digest(root.__code__))]


def _reach(root: Any, by_name: bool) -> _Reach:
    """Follow the user's imported functions from `root`. If that travels by value, only through modules."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    modules = {root.__module__} if by_name else set()
    functions = list(introspect.functions_in(root)) if by_name else [root]
    for function in functions:  # it grows meanwhile
        is_by_value = function is root and not by_name
        if not is_by_value:
            if not _is_imported(function.__globals__):
                continue
            modules.add(function.__globals__["__name__"])
        for namespace, name in introspect.read_by(function):
            travels = is_by_value and namespace is root.__globals__
            if travels or not _is_imported(namespace):
                continue
            module = namespace["__name__"]
            modules.add(module)
            if name not in _assigned_in(module, reloads.watch.generations.get(module, 0)):
                found[module, name] = namespace
            functions += [inner for inner in introspect.functions_in(namespace[name]) if inner not in functions]
    read = [(namespace, name) for (_, name), namespace in found.items()]
    return _Reach(frozenset(modules), read, _code_facts(root) if by_name else [])


@functools.lru_cache(maxsize=256)
def _reach_by_name(root: Any, last_generation: int) -> _Reach:
    """`last_generation` only keys the cache, so that any reload starts it afresh."""
    return _reach(root, by_name=True)


def _is_simple(value: object) -> bool:
    if not is_plain(value):
        return False
    return not isinstance(value, str | bytes | tuple) or len(value) <= _LONGEST_VALUE


class ModuleFacts:
    """Collects the facts about the functions and classes in one pickle, and the names of the modules that they use."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.facts: list[ModuleFact] = []

    def add_named(self, obj: Any) -> None:
        """For a function or class that travels by name."""
        if introspect.is_users(obj.__module__):
            last_generation = max(reloads.watch.generations.values(), default=0)
            self._add(_reach_by_name(obj, last_generation))

    def add_by_value(self, function: types.FunctionType) -> None:
        """For a function that travels by value, and uses a module of the user's."""
        self._add(_reach(function, by_name=False))

    def _add(self, reach: _Reach) -> None:
        self.modules |= reach.modules
        self.facts += reach.code_facts
        is_code = False
        for namespace, name in reach.globals:
            value = namespace.get(name, _ABSENT)
            if _is_simple(value):
                self.facts.append((namespace["__name__"], name, is_code, value))
