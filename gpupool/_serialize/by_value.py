"""Rebuilding functions and classes that travel by value, around one lasting namespace for their globals."""

import builtins
import contextlib
import dataclasses
import enum
import functools
import importlib
import io
import linecache
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from gpupool._protocol.code import GlobalName, NamespaceId
from gpupool._serialize import class_tokens

# Two of the numbers in a `NamespaceId`.
MAIN, LIBRARY = 0, -1

# By class: the names that the caller last gave it.
_members: "weakref.WeakKeyDictionary[type, set[str]]" = weakref.WeakKeyDictionary()
_spaces: dict[NamespaceId, dict[str, Any]] = {}
# The classes that the caller's `__main__` held under their own names when they were last sent.
named_classes: "weakref.WeakSet[type]" = weakref.WeakSet()
# The `lru_cache` functions that have come by value.
cached_functions: "weakref.WeakSet[Any]" = weakref.WeakSet()
# Whoever unpickles empties these: the functions that it held so, and each random generator with its `id` in the caller.
new_named_functions: "list[weakref.ref[types.FunctionType]]" = []
new_generators: list[tuple[Any, int]] = []


def globals_of(space: NamespaceId) -> dict[str, Any]:
    if space not in _spaces:
        name, number, package = space
        if number == LIBRARY:
            _spaces[space] = vars(importlib.import_module(name))
        else:
            # The real `__main__`, so that a task's own pickles and forks find the script's classes.
            _spaces[space] = vars(sys.modules["__main__"]) if number == MAIN else {}
            _spaces[space].update(__name__=name, __package__=package, __builtins__=builtins)
            if package and (spec := _spaces[space].get("__spec__")):
                spec.name = f"{package}.__main__"  # a relative import checks that the two agree
    return _spaces[space]


def drop_namespace(space: NamespaceId) -> None:
    """Functions that are still here keep their dict."""
    _spaces.pop(space, None)


def sent_namespaces() -> list[tuple[NamespaceId, dict[str, Any]]]:
    """Each dict of globals that the caller fills. Several ids may stand for `__main__`."""
    spaces = [(NamespaceId(*space), namespace) for space, namespace in list(_spaces.items())]
    return [(space, namespace) for space, namespace in spaces if space.number != LIBRARY]


def in_main(name: str) -> list[GlobalName]:
    return [GlobalName(space, name) for space, _ in sent_namespaces() if space.number == MAIN]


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


def fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[str, Any], list[str], bool]) -> None:
    slots, attributes, submodules, is_named = state
    if is_named:
        new_named_functions.append(weakref.ref(function))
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
        if not issubclass(known, enum.Enum) and (given := types.resolve_bases(arguments[2])) != known.__bases__:
            with contextlib.suppress(TypeError):  # the module of a base has been reloaded
                known.__bases__ = given
        return known
    # What the script's own hooks did when the class was made is already in its members and the globals.
    bases = [one for part in arguments if type(part) is tuple for one in types.resolve_bases(part)]
    sent = {one for base in bases if isinstance(base, type) for one in base.__mro__ if one in class_tokens.received}
    hooks = {base: vars(base)["__init_subclass__"] for base in sent if "__init_subclass__" in vars(base)}
    try:
        for base in hooks:
            type.__setattr__(base, "__init_subclass__", classmethod(lambda cls: None))
        cls = make(*arguments)
    finally:
        for base, hook in hooks.items():
            type.__setattr__(base, "__init_subclass__", hook)
    class_tokens.receive(token, cls)
    return cls


def fill_class(cls: Any, state: tuple[Callable[[type, Any], None], Any, dict[str, dict[str, Any]], str, bool]) -> None:
    """The third of the state is what an enum's `__init__` gave each member."""
    fill, members, details, qualname, is_named = state
    cls.__qualname__ = qualname
    if is_named:
        named_classes.add(cls)
    else:
        named_classes.discard(cls)
    for name in _members.get(cls, set()) - members[0].keys():
        with contextlib.suppress(AttributeError):
            delattr(cls, name)
    _members[cls] = set(members[0])
    fill(cls, members)
    for name, attributes in details.items():
        vars(cls[name]).update(attributes)


def by_name(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


def fill_generator(generator: Any, state: tuple[Any, int]) -> None:
    own_state, callers_id = state
    if own_state is not None:
        generator.__setstate__(own_state)
    new_generators.append((generator, callers_id))


def refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(content)
    else:
        container.extend(content)


class _ContainerUnpickler(pickle.Unpickler):
    def persistent_load(self, place: str) -> Any:
        return by_name(*place.split())


def load_with_module_containers(data: bytes) -> Any:
    """Unpickle a value that holds containers of this process's own modules, after what refills those."""
    *_, value = _ContainerUnpickler(io.BytesIO(data)).load()
    return value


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
