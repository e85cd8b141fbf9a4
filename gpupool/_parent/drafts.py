"""Pickling in the caller, where code may travel by value.

A function's globals and the classes that travel by value are not pickled with it. The draft only lists
them, and the catalog sends each as a part of its own, when it has changed.
"""

import collections
import dis
import enum
import linecache
import logging
import marshal
import pathlib
import sys
import types
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from cloudpickle.cloudpickle import _dynamic_class_reduce

from gpupool._common import classes, functions, rebuild
from gpupool._common.codec import Draft
from gpupool._common.messages import Name
from gpupool._parent import naming

_HEAP_TYPE = 1 << 9
_GLOBAL_OPERATIONS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_MUTABLE = (list, dict, set, bytearray, collections.deque, types.CellType, np.random.BitGenerator, torch.Generator)
_NO_STATE_OF_ITS_OWN = (type, types.FunctionType, types.ModuleType, enum.Enum, logging.Logger, pathlib.PurePath)


class CodeFacts(NamedTuple):
    data: bytes
    # The text of a notebook cell, which no worker could read from a file.
    source: str | None
    global_names: tuple[str, ...]
    all_names: frozenset[str]


_facts: "weakref.WeakKeyDictionary[types.CodeType, tuple[str, CodeFacts]]" = weakref.WeakKeyDictionary()


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def code_facts(code: types.CodeType) -> CodeFacts:
    file, facts = _facts.get(code, (None, None))  # equal code objects may come from different files
    if facts is None or file != code.co_filename:
        steps = (step for inner in _nested(code) for step in dis.get_instructions(inner))
        names = tuple(dict.fromkeys(step.argval for step in steps if step.opname in _GLOBAL_OPERATIONS))
        cached: Any = linecache.cache.get(code.co_filename, ())
        source = "".join(cached[2]) if len(cached) == 4 and cached[1] is None else None
        everything = frozenset(name for inner in _nested(code) for name in inner.co_names)
        facts = CodeFacts(marshal.dumps(code), source, names, everything)
        _facts[code] = code.co_filename, facts
    return facts


def _submodules(values: Iterable[object], names: frozenset[str]) -> list[str]:
    """After `import a.b`, the global is only `a`, and importing that may not bring `a.b`."""
    found = [value.__name__ for value in values if type(value) is types.ModuleType]
    roots = len(found)
    for module in found:
        found += [full for name in sorted(names) if (full := f"{module}.{name}") in sys.modules]
    return found[roots:]


def cell_contents(cell: types.CellType) -> tuple[Any] | None:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return None


class Definition:
    """Pickles as a class itself, which anywhere else pickles as its token."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        make, arguments, *rest = _dynamic_class_reduce(self._cls)
        return functions.blank_class, (classes.token_of(self._cls), make, arguments), *rest


class CallDraft(Draft):
    def __init__(self, value: object, what: str, moving: Container[int] = (), optimizers: Any = None) -> None:
        """Each optimizer met is added to `optimizers`."""
        # Each global that the value's functions use, with the dict that holds it.
        self.globals: dict[Name, dict[str, Any]] = {}
        self.classes: dict[type, None] = {}
        self._optimizers = optimizers
        super().__init__(value, what, moving)

    def has_name(self, obj: Any) -> bool:
        return naming.under_its_name(obj) is obj

    def reduce_class(self, cls: type) -> Any:
        if self.has_name(cls):
            return NotImplemented
        if not cls.__flags__ & _HEAP_TYPE:
            return super().reduce_class(cls)
        self.classes[cls] = None
        return rebuild.known_class, (classes.token_of(cls),)

    def reduce_function(self, function: types.FunctionType) -> Any:
        named = naming.under_its_name(function)
        if named is function:
            return NotImplemented
        if getattr(named, "__code__", None) is function.__code__ and function.__closure__ is named.__closure__:
            # IPython's autoreload has given an old function object its module's new code.
            return functions.by_name, (function.__module__, function.__qualname__)
        facts, namespace = code_facts(function.__code__), function.__globals__
        space = naming.space_of(namespace)
        values = [contents[0] for cell in function.__closure__ or () if (contents := cell_contents(cell))]
        if space[1] != functions.LIBRARY:
            for name in facts.global_names:
                self.globals[space, name] = namespace
                values.append(namespace.get(name))
        slots = {
            name: getattr(function, name)
            for name in ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__")
        }
        # Copies, so that a function met twice does not look like shared state.
        slots["__kwdefaults__"] = function.__kwdefaults__ and dict(function.__kwdefaults__)
        slots["__annotations__"] = dict(function.__annotations__)
        state = slots, dict(vars(function)), _submodules(values, facts.all_names)
        arguments = facts.data, facts.source, space, function.__closure__
        return functions.blank_function, arguments, state, None, None, functions.fill_function

    def reduce_other(self, obj: Any) -> Any:
        if type(obj) is types.CellType:
            return functions.blank_cell, (), cell_contents(obj), None, None, functions.fill_cell
        if self._optimizers is not None and isinstance(obj, torch.optim.Optimizer):
            self._optimizers.append(obj)
        return NotImplemented

    def marks(self) -> set[int]:
        """Numbers for the mutable objects and storages in the value. Values that share one must travel together."""
        found = {key for key, (_, obj) in self.memo.copy().items() if _is_mutable(obj)}
        with torch._C.DisableTorchFunctionSubclass():
            for leaf in self.leaves:
                if isinstance(leaf, np.ndarray):
                    found.add(id(leaf if leaf.base is None else leaf.base))
                else:
                    found.add(leaf.untyped_storage()._cdata)
        return found


def _is_mutable(obj: object) -> bool:
    kind = type(obj)
    if issubclass(kind, _MUTABLE):
        return True
    has_dict = kind.__dictoffset__ != 0 or bool(getattr(kind, "__slots__", ()))
    return has_dict and not issubclass(kind, _NO_STATE_OF_ITS_OWN) and kind.__module__ not in ("typing", "dataclasses")
