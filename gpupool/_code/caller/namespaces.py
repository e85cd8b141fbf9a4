"""Naming the dicts that hold functions' globals, and referring to them without keeping them alive.

A *loose* dict is one that no module owns, such as `exec` and unpickling make. A program may make any number of those.
Python has no weak reference to a dict, so a loose one is followed through its functions.
"""

import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from gpupool._code import introspect
from gpupool._ids import new_id
from gpupool._os.finalizers import WeakTable, on_death
from gpupool._protocol.code import NamespaceId
from gpupool._serialize.by_value import LIBRARY, MAIN

Namespace = dict[str, Any]
# Gives None once the dict has gone.
Reference = Callable[[], Namespace | None]


class _Loose:
    """One loose dict. Its functions keep this alive, and when the last of them dies, the dict counts as gone."""

    def __init__(self) -> None:
        self.number = new_id()
        self._functions: dict[int, weakref.ref[types.FunctionType]] = {}

    def add(self, function: types.FunctionType) -> None:
        if _by_function.get(function) is None:
            _by_function.put(function, self)
            self._functions[id(function)] = weakref.ref(function)
            on_death(function, self._functions.pop, id(function), None)

    def get(self) -> Namespace | None:
        alive = (function for reference in self._functions.copy().values() if (function := reference()))
        return next((function.__globals__ for function in alive), None)


_by_function: WeakTable[types.FunctionType, _Loose] = WeakTable()
# By the dict's `id`.
_by_dict: "weakref.WeakValueDictionary[int, _Loose]" = weakref.WeakValueDictionary()
# A function of the loose dict that was used last. A console's passing lambdas thus share what tasks store in globals.
_latest: types.FunctionType | None = None


def _is_modules(namespace: Namespace) -> bool:
    return getattr(sys.modules.get(str(namespace.get("__name__", ""))), "__dict__", None) is namespace


def _loose(namespace: Namespace) -> _Loose:
    global _latest
    loose = _by_dict.get(id(namespace))
    if loose is None or loose.get() is not namespace:
        loose = _by_dict[id(namespace)] = _Loose()
    if _latest is None or _latest.__globals__ is not namespace:
        _latest = types.FunctionType(_loose.__code__, namespace)
        loose.add(_latest)
    return loose


def id_of(namespace: Namespace) -> NamespaceId:
    """Functions that share their globals here share them in a worker too."""
    name = str(namespace.get("__name__", ""))
    package = namespace.get("__package__")
    module = sys.modules.get(name)
    if getattr(module, "__dict__", None) is not namespace:
        return NamespaceId(name, _loose(namespace).number, package)
    if name == "__main__":
        return NamespaceId(name, MAIN, package)
    if module is not None and introspect.is_library(module):
        return NamespaceId(name, LIBRARY, None)
    return NamespaceId(name, id(namespace), package)


def follow_if_loose(function: types.FunctionType) -> bool:
    """Returns whether its globals are loose."""
    if _is_modules(function.__globals__):
        return False
    _loose(function.__globals__).add(function)
    return True


def reference_to(namespace: Namespace) -> Reference:
    return (lambda: namespace) if _is_modules(namespace) else _loose(namespace).get
