"""Making a class again in the caller, which has freed it, for an instance that a worker has kept.

A result that may name such a class brings a pickle of it, and one of each class that it leads to. Those that the
caller still has are never loaded.
"""

import contextlib
import io
import pickle
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from gpupool._os import forks
from gpupool._os.locks import unless_stuck
from gpupool._serialize import class_tokens

_SLOTS = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__annotations__"

# So that no other thread finds a class that is half made.
_lock = threading.RLock()
forks.renew_lock_in_forks(globals(), "_lock")


def find_or_load(token: str, copies: dict[str, bytes]) -> type:
    """`copies` has the pickles by token. They name each other's classes by persistent ids, which are tokens too."""
    with unless_stuck(_lock, patience=10):
        if (known := class_tokens.lookup(token)) is not None:
            return known
        return _Loader(token, copies).load() if token in copies else class_tokens.find(token)


class _Loader(pickle.Unpickler):
    """Loads one class, and finds or loads those that it names."""

    def __init__(self, token: str, copies: dict[str, bytes]) -> None:
        super().__init__(io.BytesIO(copies[token]))
        self._copies = copies

    def persistent_load(self, token: str) -> type:
        return find_or_load(token, self._copies)


def blank_class(token: str, qualname: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    """It takes over the token, so that workers know it for the same class."""
    if (cls := class_tokens.lookup(token)) is None:
        cls = make(*arguments)
        cls.__qualname__ = qualname
        class_tokens.assign(token, cls)
    return cls


def reduce_method(function: types.FunctionType) -> Any:
    """For a function of `__main__`. It will read the caller's own globals, as the one that it replaces did."""
    slots = {name: getattr(function, name) for name in _SLOTS}
    state = slots, vars(function), function.__closure__ or ()
    return _blank_function, (function.__code__,), state, None, None, _fill_function


def _blank_function(code: types.CodeType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(sys.modules["__main__"]), None, None, cells)


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    slots, attributes, cells = state
    for name, value in slots.items():
        setattr(function, name, value)
    vars(function).update(attributes)
    for cell, original in zip(function.__closure__ or (), cells, strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            cell.cell_contents = original.cell_contents
