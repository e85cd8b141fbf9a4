"""Pickling in the caller, where code may travel by value.

A function's globals and the classes that travel by value are not pickled with it. They are only listed, and
`globals_cache` makes a definition of each. The functions in `_serialize/by_value.py` undo what is done here.
"""

import collections
import enum
import linecache
import logging
import marshal
import pathlib
import pickle
import random
import sys
import types
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from gpupool._code import bytecode
from gpupool._code.caller import importable, mentions, module_containers, namespaces
from gpupool._code.caller.module_containers import Place
from gpupool._code.caller.module_drift import ModuleFacts
from gpupool._code.introspect import Names, cell_contents, closure_values, is_library, names_in
from gpupool._code.per_worker import Loader
from gpupool._ids import new_id
from gpupool._internals import of_libraries, of_torch
from gpupool._os.finalizers import WeakTable
from gpupool._protocol.code import WHOLE_DICT, GlobalName
from gpupool._protocol.payloads import make
from gpupool._serialize import by_value, class_tokens, decode
from gpupool._serialize.encode import is_plain
from gpupool._serialize.layout import Leaf
from gpupool._serialize.pickler import PickledValue
from gpupool._serialize.reducers.other_reducers import SINGLETONS

# The flag of a class that was made at run time, and not compiled in.
_HEAP_TYPE = 1 << 9
_MUTABLE = (list, dict, set, bytearray, collections.deque, types.CellType, np.random.BitGenerator, torch.Generator)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_NO_STATE_OF_ITS_OWN = (type, types.FunctionType, types.ModuleType, enum.Enum, logging.Logger, pathlib.PurePath)


class _Marshalled(NamedTuple):
    code: bytes
    # The text of its notebook cell, which no worker could read from a file.
    source: str | None
    names: Names
    sorted_names: list[str]
    lookups: bytecode.Lookups


_marshalled: WeakTable[types.CodeType, _Marshalled] = WeakTable()
_function_ids: WeakTable[types.FunctionType, int] = WeakTable()
# Workers tell random generators apart by their `id` here, so the latest are held, and a new one gets another.
_recent_generators: collections.deque[object] = collections.deque(maxlen=256)


def _is_named_in_main(obj: Any) -> bool:
    return vars(sys.modules["__main__"]).get(obj.__qualname__) is obj


def _cell_source(file: str) -> str | None:
    match linecache.cache.get(file):
        case (_, None, lines, _):  # it has no time of modification, so it is not from a real file
            return "".join(lines)
    return None


def _marshal(code: types.CodeType) -> _Marshalled:
    known = _marshalled.get(code)
    if known is None:
        file = code.co_filename
        names = names_in(code)
        facts = names, sorted(names.everything), bytecode.lookups(code)
        known = _Marshalled(marshal.dumps(code), _cell_source(file), *facts)
        _marshalled.put(code, known)
    return known


def is_stateless(function: types.FunctionType) -> bool:
    """Whether it holds nothing but its code and plain defaults."""
    has_state = function.__closure__ or vars(function) or function.__kwdefaults__
    return not has_state and is_plain(function.__defaults__)


def _identity(function: types.FunctionType) -> tuple[int, str] | None:
    """A key under which a stateless function is one object in the worker, however many pickles bring it."""
    if not is_stateless(function):
        return None
    function_id = _function_ids.get(function) or _function_ids.setdefault(function, new_id())
    return function_id, repr(function.__defaults__)


def _submodules(values: Iterable[object], names: list[str]) -> list[str]:
    """Those that code with these `names` may reach through the modules among `values`.

    After `import a.b`, the global is only `a`, and importing that may not bring `a.b`.
    """
    found = [value.__name__ for value in values if type(value) is types.ModuleType]
    if not found:
        return found
    roots = len(found)
    for module in found:  # it grows meanwhile
        for name in names:
            submodule = f"{module}.{name}"
            if submodule in sys.modules:
                found.append(submodule)
    return found[roots:]


def _function_slots(function: types.FunctionType) -> dict[str, Any]:
    return {
        "__name__": function.__name__,
        "__qualname__": function.__qualname__,
        "__module__": function.__module__,
        "__doc__": function.__doc__,
        "__defaults__": function.__defaults__,
        # Copies, so that a function met twice does not look like shared state.
        "__kwdefaults__": function.__kwdefaults__ and dict(function.__kwdefaults__),
        "__annotations__": dict(function.__annotations__),
    }


def _enum_attributes(member: enum.Enum) -> dict[str, Any]:
    """What its class's `__init__` gave it."""
    return {name: value for name, value in vars(member).items() if not name.endswith("_")}


class ClassByValue:
    """Wraps a class for its own definition: this pickles as its content, where the class gives only its token."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        cls = self.cls
        create, arguments, (members, slots), _, _, fill = of_libraries.reduce_class(cls)
        members.pop("__slotnames__", None)  # pickling an instance adds it, and that is no change
        of_libraries.drop_pydantic_scope(members)
        enum_attributes = {}
        if issubclass(cls, enum.Enum):
            enum_attributes = {member.name: _enum_attributes(member) for member in cls}
        elif "__slots__" in members and not issubclass(cls, tuple):
            _metaclass, _name, _bases, class_body, *_ = arguments
            class_body["__slots__"] = members["__slots__"]
        blank = class_tokens.token_of(cls), create, arguments
        state = fill, (members, slots), enum_attributes, cls.__qualname__, _is_named_in_main(cls)
        return by_value.blank_class, blank, state, None, None, by_value.fill_class


class MutableIds(NamedTuple):
    """Identifies the mutable objects and the storages in a value. Values that share one must be pickled together."""

    objects: set[int]
    storages: set[int]

    def is_empty(self) -> bool:
        return not (self.objects or self.storages)


class PickledCall(PickledValue):
    """A call, an item, a global or a class, pickled, with lists of what a worker needs before it can use it."""

    def __init__(self, value: object, what: str, moving: Container[int] = (), optimizers: Any = None) -> None:
        """Each optimizer met is added to `optimizers`."""
        # Each global that its by-value functions use, with the dict that holds it; and those that they assign to.
        self.globals: dict[GlobalName, dict[str, Any]] = {}
        self.assigned: set[GlobalName] = set()
        # The globals that its code mentions only in text, and whether that code may look up any by name.
        self.mentioned: dict[GlobalName, dict[str, Any]] = {}
        self.looks_by_name = False
        # Where the containers are that its imported code fills.
        self.filled: tuple[Place, ...] = ()
        # An ordered set of the classes that travel by value.
        self.classes: dict[type, None] = {}
        # The modules of whatever travels by name.
        self.named_modules: set[str] = set()
        # The modules that its by-value functions import, or reach through a package.
        self.imports: list[str] = []
        self.module_facts = ModuleFacts()
        # Whether it holds a parameter that `share_memory()` was called on.
        self.uses_share_memory = False
        self._optimizers = optimizers
        super().__init__(value, what, moving)
        self._source = value, what
        if self.filled:
            self.keep_in_modules(self.filled)

    def keep_in_modules(self, places: Iterable[Place]) -> None:
        """If the value holds the containers at these places, have it get the worker's own."""
        memo = self.memo.copy()
        held = [place for place in sorted({*places, *self.filled}) if id(module_containers.at(place)) in memo]
        if held:
            again = _WithModuleContainers(held, *self._source, self.moving)
            self.data = pickle.dumps(_Reduced(by_value.load_with_module_containers, again.data), 5)
            self.leaves = again.leaves

    def add_leaf(self, leaf: Leaf) -> int:
        # Not any tensor: a `DataLoader`'s batches are in torch's shared memory too.
        is_parameter = type(leaf) is not torch.Tensor and isinstance(leaf, torch.nn.Parameter)
        if is_parameter and leaf.is_cpu and leaf.is_shared():  # type: ignore[union-attr]
            self.uses_share_memory = True
        return super().add_leaf(leaf)

    def has_name(self, obj: Any) -> bool:
        """Whether `obj` travels by name. If so, its module is noted."""
        if importable.under_its_name(obj) is not obj:
            return False
        self.named_modules.add(obj.__module__)
        self.module_facts.add_named(obj)
        self.filled += module_containers.filled_by(obj)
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
        has_same_code = getattr(named, "__code__", None) is function.__code__
        if has_same_code and function.__closure__ is None and self.has_name(named):
            # IPython's autoreload has given an old function object its module's new code.
            return by_value.by_name, (function.__module__, function.__qualname__)
        return self._reduce_by_value(function)

    def _reduce_by_value(self, function: types.FunctionType) -> Any:
        marshalled = _marshal(function.__code__)
        names = marshalled.names
        namespace = function.__globals__
        namespace_id = namespaces.id_of(namespace)
        used = closure_values(function) if function.__closure__ else []
        if namespace_id.number == by_value.LIBRARY:  # its globals are those of the worker's own import
            self.filled += module_containers.filled_by_function(function)
        else:
            if namespace_id.number != by_value.MAIN and namespaces.follow_if_loose(function):
                self.globals[GlobalName(namespace_id, WHOLE_DICT)] = namespace
            for name in names.globals:
                self.globals[make(GlobalName, (namespace_id, name))] = namespace
                used.append(namespace.get(name))
            if names.assigned:
                self.assigned.update(GlobalName(namespace_id, name) for name in names.assigned)
            for value in used:
                if type(value) is types.ModuleType and not is_library(value):
                    self.module_facts.add_by_value(function)
                    break
            self._mention_for_function(function, marshalled.lookups, used)
        submodules = _submodules(used, marshalled.sorted_names) if used else []
        self.imports += names.imports
        self.imports += submodules
        state = _function_slots(function), dict(vars(function)), submodules, _is_named_in_main(function)
        # The id goes as a plain tuple, which is equal to it and quicker to pickle.
        blank = marshalled.code, marshalled.source, tuple(namespace_id), function.__closure__, _identity(function)
        return by_value.blank_function, blank, state, None, None, by_value.fill_function

    def _mention(self, names: Iterable[str], namespace: dict[str, Any]) -> None:
        for name in names:
            if name in namespace and name != "__builtins__":
                self.mentioned[GlobalName(namespaces.id_of(namespace), name)] = namespace

    def _mention_for_function(self, function: types.FunctionType, lookups: bytecode.Lookups, used: list[Any]) -> None:
        """The names in its hints and its string literals. `used` are the values that its instructions name."""
        if lookups.evaluates or (used and mentions.any_reads_frames(used, lookups.calls_eval)):
            self.looks_by_name = True
            self._mention(lookups.words, function.__globals__)
        elif lookups.queries and "pandas" in sys.modules:
            self.looks_by_name = True
        if lookups.pandas_names:
            self._mention(lookups.pandas_names, function.__globals__)
        if function.__annotations__ and (hinted := mentions.in_hints(function.__annotations__.values())):
            self._mention(hinted, function.__globals__)

    def _mention_for_class(self, cls: type) -> None:
        """The names in its hints, and the class that it is nested in, through which pickle finds it."""
        if cls.__module__ == "__main__":
            outermost, dot, _ = cls.__qualname__.partition(".")
            names = [outermost] if dot and "<locals>" not in cls.__qualname__ else []
            names += mentions.in_hints(mentions.own_hints(cls))
            self._mention(names, vars(sys.modules["__main__"]))

    def reduce_other(self, obj: Any) -> Any:
        if type(obj) is ClassByValue:
            self._mention_for_class(obj.cls)
        elif issubclass(type(obj), _GENERATORS):
            return _reduce_generator(obj)
        if type(obj) is types.CellType:
            return by_value.blank_cell, (), cell_contents(obj), None, None, by_value.fill_cell
        if type(obj) is Loader and self.has_name(obj):
            return by_value.by_name, (obj.__module__, obj.__qualname__)  # type: ignore[attr-defined]
        if self._optimizers is not None and isinstance(obj, torch.optim.Optimizer):
            self._optimizers.append(obj)
        return NotImplemented

    def mutable_ids(self) -> MutableIds:
        with of_torch.ignoring_subclasses():
            storages = {_storage_id(leaf) for leaf in self.leaves}
        # Pickle's memo has every object that it met, by `id`.
        objects = {key for key, (_, obj) in self.memo.copy().items() if _is_mutable(obj)}
        return MutableIds(objects, storages)


def _reduce_generator(generator: Any) -> Any:
    """As usual, but the worker is told of it."""
    create, arguments, *rest = generator.__reduce_ex__(5)
    state = rest[0] if rest else None
    _recent_generators.append(generator)
    return create, arguments, (state, id(generator)), None, None, by_value.fill_generator


class _Reduced:
    """Unpickles as what `function(*args)` returns."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduction = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class _WithModuleContainers(PickledCall):
    """A pickle that refers to some containers by their place in a module, and first gives them the caller's content."""

    def __init__(self, places: list[Place], value: object, what: str, moving: Container[int]) -> None:
        containers = [module_containers.at(place) for place in places]
        self._places = {id(one): " ".join(place) for one, place in zip(containers, places, strict=True)}
        refills = [
            _Reduced(by_value.refill, one, [*(one.items() if isinstance(one, dict) else one)]) for one in containers
        ]
        super().__init__((*refills, value), what, moving)

    def persistent_id(self, obj: object) -> str | None:
        return self._places.get(id(obj))

    def keep_in_modules(self, places: Iterable[Place]) -> None:
        """That is done."""


def _storage_id(leaf: Leaf) -> int:
    if isinstance(leaf, np.ndarray):
        return id(leaf if leaf.base is None else leaf.base)
    return int(leaf.untyped_storage()._cdata)


def _is_mutable(obj: object) -> bool:
    kind = type(obj)
    if id(obj) in SINGLETONS:
        return False
    if issubclass(kind, _MUTABLE):
        return True
    has_dict = kind.__dictoffset__ != 0 or bool(getattr(kind, "__slots__", ()))
    return has_dict and not issubclass(kind, _NO_STATE_OF_ITS_OWN) and kind.__module__ not in ("typing", "dataclasses")
