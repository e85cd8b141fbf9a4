"""Format 2's digests. They also see code under decorators, base classes, modules and hooks.

They leave out what differs between two runs of one program: caches, random ids, and the numbers of hooks.
"""

import enum
import fractions
import functools
import pathlib
import types
import weakref
from typing import Any

from gpupool._checkpoint.digest import arrays, code, format1
from gpupool._code.introspect import by_its_name, is_library, is_users
from gpupool._internals import of_compile
from gpupool._stored_names import stored_module

_CACHES = weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet
# Libraries keep their own records on a class under names like `__this__`. These are the ones that the user decides.
_USERS_DUNDERS = {"__pydantic_fields__", "__private_attributes__"}
# Something of the user's that an argument mentions, and of which its key has only a part.
Definition = type | types.ModuleType | types.FunctionType
# By `id`.
Definitions = dict[int, Definition]


class Digester(format1.Digester):
    """Digests code with all that it reads, so that a resumed job can warn of a change."""

    def add_compound(self, value: Any) -> None:
        kind = type(value)
        if kind is list or kind is tuple or kind is dict:
            super().add_compound(value)
        elif (original := of_compile.uncompiled(value)) is not value:
            self.add_all("compiled", [original])
        elif isinstance(value, types.ModuleType) and not is_library(value):
            self.add_module(value)
        elif isinstance(value, property):
            self.add_all("property", [value.fget, value.fset, value.fdel])
        elif isinstance(value, staticmethod | classmethod):
            self.add_all(kind.__name__, [value.__func__])
        elif isinstance(value, functools.cached_property):
            self.add_all("cached_property", [value.func])
        elif isinstance(value, enum.Enum):  # the name of a union of flags differs between versions of Python
            self.add_all("member", [kind, value.value, None if isinstance(value, enum.Flag) else value.name])
        elif type(value) is fractions.Fraction:  # and so does this pickle
            self.add_all("fraction", [value.numerator, value.denominator])
        elif (state := arrays.stable_state(value)) is not None:
            self.add_all("state", [kind, state])
        else:
            super().add_compound(value)
            if isinstance(value, types.CodeType):
                self.add((value.co_flags, value.co_posonlyargcount))

    def add_module(self, module: types.ModuleType) -> None:
        """A module of the user's that is passed around, so that any of its attributes may be read."""
        members = [(name, _or_name(member)) for name, member in sorted(vars(module).items()) if name[:2] != "__"]
        self.add_all("module", [module.__name__, members])

    def add_code(self, value: type | types.FunctionType) -> None:
        if isinstance(value, types.GenericAlias):  # Python 3.10 takes `list[int]` for a class
            self.write("compound", self._digest_once(value))
        elif isinstance(value, type):
            self.add_class(value)
        elif self.add_name(value, value.__module__, value.__qualname__):
            self._add_function(value)

    def add_class(self, cls: type, with_data: bool = True) -> None:
        if self.add_name(cls, cls.__module__, cls.__qualname__) and (bases := _users_bases(cls)):
            members = [
                [(name, member) for name, member in _members(base) if with_data or not _is_keyed(cls, name, member)]
                for base in bases
            ]
            self.add_all("class", [[base.__qualname__ for base in cls.__mro__], type(cls), members])

    def _add_function(self, function: types.FunctionType) -> None:
        home = str(function.__globals__.get("__name__"))
        defaults = function.__defaults__, function.__kwdefaults__
        closure = [contents and _or_name(contents[0]) for contents in code.closure_of(function)]
        if is_users(home):
            read = [(name, _or_name(value)) for name, value in code.values_read(function, follows_imports=False)]
            imported = code.imported_sources(function)
            self.add_all("function", [function.__code__, defaults, closure, dict(vars(function)), read, imported])
        elif not is_users(function.__module__) and by_its_name(function) is function:
            pass  # a library's own, which counts by its name
        elif (original := of_compile.uncompiled(function)) is not function:
            self.add_all("compiled", [original])
        elif home == "functools" and "registry" in vars(function):  # `singledispatch`
            self.add_all("dispatcher", [vars(function)["registry"]])
        elif home.partition(".")[0] == "gpupool":  # our wrappers hold random ids, and change between releases
            self.add_all("our wrapper", [value for value in closure if callable(value)])
        else:
            kept = [value for value in closure if not isinstance(value, _CACHES)]
            self.add_all("wrapper", [function.__code__.co_name, defaults, kept, vars(function).get("__wrapped__")])

    def add_reduction(self, reduced: tuple[Any, ...]) -> None:
        super().add_reduction((*reduced, None, None, None))  # some versions of Python leave out what is None

    def add_global(self, value: Any, name: str) -> None:
        super().add_global(value, name)
        if is_users(getattr(value, "__module__", "builtins")):  # its name does not say what it is
            self.add_all("named object", [type(value), getattr(value, "__dict__", None)])

    def add_opaque(self, value: Any, error: Exception) -> None:
        content = format1.content_of_unpicklable(value)
        attributes = getattr(value, "__dict__", None) if callable(value) or _users_bases(type(value)) else None
        self.add_all("opaque", [type(value), content, attributes])


class ArgumentDigester(Digester):
    """Digests items and constants. Raises pickle's error for one whose content it cannot see.

    A class counts by its name and its data, so that editing a method leaves the items the same items. What is left
    out of the digest is listed in `definitions`, for `digest_definition`.
    """

    def __init__(self, definitions: Definitions, tables: dict[int, tuple[object, bytes | None]]) -> None:
        """`tables` has, by `id`, each list or other container on a class, with its digest if it is data."""
        super().__init__()
        self._definitions = definitions
        self._tables = tables

    def add_module(self, module: types.ModuleType) -> None:
        self._definitions[id(module)] = module
        self.add_all("module", [module.__name__])

    def add_class(self, cls: type, with_data: bool = True) -> None:
        data = []
        for base in _users_bases(cls):
            self._definitions[id(cls)] = cls
            data += [(name, member) for name, member in sorted(vars(base).items()) if _may_be_keyed(cls, name)]
        fields = [(name, digest) for name, member in data if (digest := self._digest_data(member))]
        module = stored_module(cls.__module__, cls.__qualname__).removesuffix("._local")  # Python 3.13's `pathlib`
        self.add_all("class", [module, cls.__qualname__, fields])

    def _digest_data(self, member: object) -> bytes | None:
        if format1.is_plain(member):
            return self.of(member)
        if id(member) not in self._tables:  # only once, since it may be a whole vocabulary
            self._tables[id(member)] = member, Digester().of(member) if _is_data(member) else None
        return self._tables[id(member)][1]

    def add_opaque(self, value: Any, error: Exception) -> None:
        content = format1.content_of_unpicklable(value)
        if content is None:
            raise error
        self.add_all("unpicklable", [type(value).__name__, content])


def digest_definition(definition: Definition) -> bytes:
    """All of a class or a module that `ArgumentDigester` leaves out."""
    return _DefinitionDigester(definition).of(definition)


class _DefinitionDigester(Digester):
    """Leaves out one class's data."""

    def __init__(self, definition: object) -> None:
        super().__init__()
        self._definition = definition

    def add_class(self, cls: type, with_data: bool = True) -> None:
        super().add_class(cls, with_data=cls is not self._definition)


def _or_name(value: object) -> object:
    """A module's name in its place, where the attributes that are read of it count by themselves."""
    return ("module", value.__name__) if type(value) is types.ModuleType else value


def _users_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if is_users(base.__module__)]


def _members(cls: type) -> list[tuple[str, Any]]:
    """What the user has put on a class, without what the interpreter and libraries have."""
    members = []
    for name, member in sorted(vars(cls).items()):
        is_record = name.startswith("__") or (issubclass(cls, enum.Enum) and name[0] == name[-1] == "_")
        is_method = hasattr(type(member), "__get__")
        if name not in format1.CLASS_NOISE and (is_method or not is_record or name in _USERS_DUNDERS):
            members.append((name, member))
    if issubclass(cls, enum.Enum):
        members.append(("", [(name, member.value) for name, member in cls.__members__.items()]))
    return members


def _may_be_keyed(cls: type, name: str) -> bool:
    """An enum's attributes differ between versions of Python, and its members count by their values."""
    return not name.startswith("__") and not issubclass(cls, enum.Enum)


def _is_keyed(cls: type, name: str, member: object) -> bool:
    return _may_be_keyed(cls, name) and _is_data(member)


def _is_data(value: Any, depth: int = 0) -> bool:
    """Whether it is made of plain values, paths, arrays and tensors, in Python's own containers."""
    kind = type(value)
    if kind in (list, tuple, set, frozenset, dict):
        members = value.items() if kind is dict else value
        return depth < 16 and all(_is_data(member, depth + 1) for member in members)
    if kind.__module__ in ("numpy", "torch"):
        return hasattr(kind, "dtype") or kind.__name__ in ("dtype", "device")
    return format1.is_plain(value) or isinstance(value, pathlib.PurePath)
