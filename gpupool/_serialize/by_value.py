"""Rebuilding functions and classes that travel by value, around one lasting namespace for their globals."""

import builtins
import contextlib
import dataclasses
import enum
import functools
import importlib
import linecache
import marshal
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from gpupool._protocol.code import GlobalName, NamespaceId
from gpupool._serialize import class_tokens

# A space's number, where it is not the `id` of the caller's dict.
MAIN, LIBRARY = 0, -1

# By class: the names that the caller last gave it.
_members: dict[type, set[str]] = {}
_spaces: dict[NamespaceId, dict[str, Any]] = {}


def globals_of(space: NamespaceId) -> dict[str, Any]:
    if space not in _spaces:
        name, number, package = space
        if number == LIBRARY:
            _spaces[space] = vars(importlib.import_module(name))
        else:
            # The real `__main__`, so that a task's own pickles and forks find the script's classes.
            _spaces[space] = vars(sys.modules["__main__"]) if number == MAIN else {}
            _spaces[space].update(__name__=name, __package__=package, __builtins__=builtins)
    return _spaces[space]


@functools.lru_cache(maxsize=4096)
def _code(data: bytes, source: str | None) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    if source is not None:
        linecache.cache[code.co_filename] = len(source), None, source.splitlines(True), code.co_filename
    return code


_functions: "weakref.WeakValueDictionary[object, types.FunctionType]" = weakref.WeakValueDictionary()


def blank_function(
    code: bytes, source: str | None, space: NamespaceId, cells: tuple[types.CellType, ...] | None, identity: object
) -> types.FunctionType:
    function = types.FunctionType(_code(code, source), globals_of(space), None, None, cells)
    return function if identity is None else _functions.setdefault((identity, code), function)


def fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[str, Any], list[str]]) -> None:
    slots, attributes, submodules = state
    for name, value in slots.items():
        setattr(function, name, value)
    function.__dict__.update(attributes)
    for name in submodules:
        if name not in sys.modules:
            with contextlib.suppress(ImportError):  # a name that only looked like one of the function's
                importlib.import_module(name)


def blank_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def blank_class(token: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    if (known := class_tokens.lookup(token)) is not None:
        if not issubclass(known, enum.Enum) and (bases := types.resolve_bases(arguments[2])) != known.__bases__:
            with contextlib.suppress(TypeError):  # the module of a base has been reloaded
                known.__bases__ = bases
        return known
    # What the script's own hooks did when the class was made is already in its members and the globals.
    hooks = {
        base: vars(base)["__init_subclass__"] for base in class_tokens.received if "__init_subclass__" in vars(base)
    }
    try:
        for base in hooks:
            type.__setattr__(base, "__init_subclass__", classmethod(lambda cls: None))
        cls = make(*arguments)
    finally:
        for base, hook in hooks.items():
            type.__setattr__(base, "__init_subclass__", hook)
    class_tokens.receive(token, cls)
    return cls


def fill_class(cls: Any, state: tuple[Callable[[type, Any], None], Any, dict[str, dict[str, Any]]]) -> None:
    """The last of the state is what an enum's `__init__` gave each member."""
    fill, members, details = state
    for name in _members.get(cls, set()) - members[0].keys():
        with contextlib.suppress(AttributeError):
            delattr(cls, name)
    _members[cls] = set(members[0])
    fill(cls, members)
    for name, attributes in details.items():
        vars(cls[name]).update(attributes)


def by_name(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


@dataclasses.dataclass
class WithConstants:
    """A map's function, with the arguments that `itertools.repeat` gave it, by position."""

    function: Callable[..., Any]
    constants: dict[int, Any]

    def __call__(self, *varying: Any) -> Any:
        args = list(varying)
        for position, value in self.constants.items():
            args.insert(position, value)
        return self.function(*args)


class OwnFunction(NamedTuple):
    """An item of a map that cannot use the function that all the others share."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    # The globals that hold the same tensors.
    globals: dict[GlobalName, Any]
