"""Pickling in the caller, where code may travel by value.

A function's globals and the classes that travel by value are not pickled with it. The draft only lists
them, and the catalog sends each as a part of its own, when it has changed.
"""

import collections
import enum
import linecache
import logging
import marshal
import pathlib
import sys
import types
import weakref
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from cloudpickle.cloudpickle import _dynamic_class_reduce

from gpupool._code.caller import importable
from gpupool._code.caller.module_drift import ModuleFacts
from gpupool._code.introspect import cell_contents, is_library, names_in
from gpupool._code.per_worker import Loader
from gpupool._ids import new_id
from gpupool._protocol.code import GlobalName
from gpupool._serialize import by_value, class_tokens, decode
from gpupool._serialize.encode import is_plain
from gpupool._serialize.layout import Leaf
from gpupool._serialize.other_reducers import SINGLETONS
from gpupool._serialize.pickler import PickledValue

_HEAP_TYPE = 1 << 9
_TRAINERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_MUTABLE = (list, dict, set, bytearray, collections.deque, types.CellType, np.random.BitGenerator, torch.Generator)
_NO_STATE_OF_ITS_OWN = (type, types.FunctionType, types.ModuleType, enum.Enum, logging.Logger, pathlib.PurePath)


_marshalled: "weakref.WeakKeyDictionary[types.CodeType, tuple[str, bytes, str | None]]" = weakref.WeakKeyDictionary()


def _marshal(body: types.CodeType) -> tuple[bytes, str | None]:
    """With the text of its notebook cell, which no worker could read from a file."""
    known = _marshalled.get(body)
    if known is None or known[0] != body.co_filename:  # equal code objects may come from different files
        cached: Any = linecache.cache.get(body.co_filename, ())
        source = "".join(cached[2]) if len(cached) == 4 and cached[1] is None else None
        known = _marshalled[body] = body.co_filename, marshal.dumps(body), source
    return known[1:]


_serials: "weakref.WeakKeyDictionary[types.FunctionType, int]" = weakref.WeakKeyDictionary()


def _identity(function: types.FunctionType) -> tuple[int, str] | None:
    """A function with no state of its own is one object in the worker, however many parts bring it."""
    if function.__closure__ or vars(function) or function.__kwdefaults__ or not is_plain(function.__defaults__):
        return None
    return _serials.get(function) or _serials.setdefault(function, new_id()), repr(function.__defaults__)


def _submodules(values: Iterable[object], names: frozenset[str]) -> list[str]:
    """After `import a.b`, the global is only `a`, and importing that may not bring `a.b`."""
    found = [value.__name__ for value in values if type(value) is types.ModuleType]
    roots = len(found)
    for module in found:
        found += [full for name in sorted(names) if (full := f"{module}.{name}") in sys.modules]
    return found[roots:]


class ClassByValue:
    """Pickles as a class itself, which anywhere else pickles as its token."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        cls = self._cls
        make, arguments, (members, slots), _, _, fill = _dynamic_class_reduce(cls)
        members.pop("__slotnames__", None)  # pickling an instance adds it, and that is no change
        details = {}
        if issubclass(cls, enum.Enum):
            details = {m.name: {k: v for k, v in vars(m).items() if not k.endswith("_")} for m in cls}
        elif "__slots__" in members and not issubclass(cls, tuple):
            arguments[3]["__slots__"] = members["__slots__"]
        state = fill, (members, slots), details
        return (
            by_value.blank_class,
            (class_tokens.token_of(cls), make, arguments),
            state,
            None,
            None,
            by_value.fill_class,
        )


class Marks(NamedTuple):
    """Numbers for the mutable objects and the storages in a value. Values that share one must travel together."""

    objects: set[int]
    storages: set[int]


class PickledCall(PickledValue):
    def __init__(self, value: object, what: str, moving: Container[int] = (), optimizers: Any = None) -> None:
        """Each optimizer met is added to `optimizers`."""
        # Each global that the value's functions use, with the dict that holds it.
        self.globals: dict[GlobalName, dict[str, Any]] = {}
        self.assigned: set[GlobalName] = set()
        self.classes: dict[type, None] = {}
        self.named_modules: set[str] = set()
        self.expected = ModuleFacts()
        self.has_torchs_sharing = False
        self._optimizers = optimizers
        super().__init__(value, what, moving)

    def add_leaf(self, leaf: Leaf) -> int:
        # Not any tensor: a `DataLoader`'s batches are in torch's shared memory too.
        if isinstance(leaf, torch.nn.Parameter) and leaf.is_cpu and leaf.is_shared():  # type: ignore[no-untyped-call]
            self.has_torchs_sharing = True
        return super().add_leaf(leaf)

    def has_name(self, obj: Any) -> bool:
        if importable.under_its_name(obj) is not obj:
            return False
        self.named_modules.add(obj.__module__)
        self.expected.add_named(obj)
        return True

    def reduce_class(self, cls: type) -> Any:
        if self.has_name(cls):
            return NotImplemented
        if not cls.__flags__ & _HEAP_TYPE:
            return super().reduce_class(cls)
        self.classes[cls] = None
        return decode.known_class, (class_tokens.token_of(cls),)

    def reduce_function(self, function: types.FunctionType) -> Any:
        if self.has_name(function):
            return NotImplemented
        named = importable.under_its_name(function)
        if (
            getattr(named, "__code__", None) is function.__code__
            and function.__closure__ is None
            and self.has_name(named)
        ):
            # IPython's autoreload has given an old function object its module's new code.
            return by_value.by_name, (function.__module__, function.__qualname__)
        names, namespace = names_in(function.__code__), function.__globals__
        space = importable.space_of(namespace)
        values = [contents[0] for cell in function.__closure__ or () if (contents := cell_contents(cell))]
        if space[1] != by_value.LIBRARY:
            for name in names.globals:
                self.globals[GlobalName(space, name)] = namespace
                values.append(namespace.get(name))
            self.assigned.update(GlobalName(space, name) for name in names.assigned)
            if any(type(value) is types.ModuleType and not is_library(value) for value in values):
                self.expected.add_by_value(function)
        slots = {
            name: getattr(function, name)
            for name in ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__")
        }
        # Copies, so that a function met twice does not look like shared state.
        slots["__kwdefaults__"] = function.__kwdefaults__ and dict(function.__kwdefaults__)
        slots["__annotations__"] = dict(function.__annotations__)
        state = slots, dict(vars(function)), _submodules(values, names.everything)
        arguments = *_marshal(function.__code__), tuple(space), function.__closure__, _identity(function)
        return by_value.blank_function, arguments, state, None, None, by_value.fill_function

    def reduce_other(self, obj: Any) -> Any:
        if type(obj) is types.CellType:
            return by_value.blank_cell, (), cell_contents(obj), None, None, by_value.fill_cell
        if type(obj) is Loader and self.has_name(obj):
            return by_value.by_name, (obj.__module__, obj.__qualname__)  # type: ignore[attr-defined]
        if self._optimizers is not None and isinstance(obj, _TRAINERS):
            self._optimizers.append(obj)
        return NotImplemented

    def marks(self) -> Marks:
        with torch._C.DisableTorchFunctionSubclass():
            storages = {
                id(leaf if leaf.base is None else leaf.base)
                if isinstance(leaf, np.ndarray)
                else leaf.untyped_storage()._cdata
                for leaf in self.leaves
            }
        return Marks({key for key, (_, obj) in self.memo.copy().items() if _is_mutable(obj)}, storages)


def _is_mutable(obj: object) -> bool:
    kind = type(obj)
    if id(obj) in SINGLETONS:
        return False
    if issubclass(kind, _MUTABLE):
        return True
    has_dict = kind.__dictoffset__ != 0 or bool(getattr(kind, "__slots__", ()))
    return has_dict and not issubclass(kind, _NO_STATE_OF_ITS_OWN) and kind.__module__ not in ("typing", "dataclasses")
