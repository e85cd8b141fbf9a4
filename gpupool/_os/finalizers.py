"""Acting on an object's death without running any Python code.

A Ctrl-C that arrives during a finalizer written in Python is raised there, printed and lost. So whatever may die on
the user's thread has callbacks that are made of built-ins, which `weakref.finalize` and weak dictionaries do not.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from gpupool._ids import new_id

_K = TypeVar("_K")
_V = TypeVar("_V")

# Keeps weak references alive until their callbacks have run. Clearing it cancels them.
Pending = dict[int, "weakref.ref[Any]"]
_pending: Pending = {}


def on_death(
    obj: object, function: Callable[..., object], *args: object, pending: Pending = _pending
) -> Callable[[], object]:
    """Call the built-in `function(*args)` once: when `obj` dies, or when the result is called. Not at exit."""
    key = new_id()
    steps = zip(itertools.starmap(function, [args]), map(pending.pop, [key], [None]), strict=False)
    run = functools.partial(next, steps)  # its argument becomes the default of `next`
    pending[key] = weakref.ref(obj, run)
    return functools.partial(run, None)


class WeakTable(Generic[_K, _V]):
    """A value for each of some objects, by identity, for as long as the object lives. Any thread may use it."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[_K], _V]] = {}

    def get(self, key: _K) -> _V | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def put(self, key: _K, value: _V) -> None:
        self._entries[id(key)] = self._entry(key, value)

    def setdefault(self, key: _K, value: _V) -> _V:
        return self._entries.setdefault(id(key), self._entry(key, value))[1]

    def clear(self) -> None:
        self._entries.clear()

    def _entry(self, key: _K, value: _V) -> tuple[weakref.ref[_K], _V]:
        return weakref.ref(key, functools.partial(self._entries.pop, id(key))), value
