"""A digest of a value's content, the same in every run and every process.

A pickle is no such thing: it depends on which equal objects happen to be one object, on the order
of sets, and on where in a file a function stands.
"""

import copyreg
import enum
import functools
import hashlib
import pathlib
import sys
import types
from collections.abc import Iterable
from typing import Any

from gpupool._code import introspect
from gpupool._stored_names import stored_module

_CACHES = ("_lru_cache_wrapper", "Loader")
_SCALARS = (type(None), bool, float, complex, type(Ellipsis), type(NotImplemented))
# What the interpreter and the standard library leave on a class, which says nothing that the rest does not.
_CLASS_NOISE = {
    "__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "__firstlineno__", "_abc_impl",
    "__dataclass_fields__", "__dataclass_params__", "__annotations__", "__annotate_func__", "__annotations_cache__",
}  # fmt: skip


class Digester:
    """The user's functions and classes count by their code and all that it reads. A library's count by name."""

    shared_by_place = True

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        # By `id`, and held so that no number is reused: with the order of its visit, and its digest once that stands.
        self._compounds: dict[int, tuple[object, int, bytes | None]] = {}
        self._oldest_reached = 0
        # The user's modules whose code or globals have counted.
        self.modules: set[object] = set()
        self._met: dict[int, tuple[int, object]] = {}

    def of(self, value: object) -> bytes:
        outer, self._hash = self._hash, hashlib.sha256()
        try:
            self.add(value)
            return self._hash.digest()
        finally:
            self._hash = outer

    def write(self, tag: str, data: Any = b"") -> None:
        self._hash.update(f"{tag} {len(data)} ".encode())
        self._hash.update(data)

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind is str:
            self.write("str", value.encode("utf-8", "surrogatepass"))
        elif kind is int:
            self.write("int", hex(value).encode())
        elif kind in _SCALARS:
            self.write(repr(value))
        elif kind is bytes or kind is bytearray:
            self.write(kind.__name__, value)
        elif isinstance(value, type | types.FunctionType):
            self.add_code(value)
        else:
            self.write("compound", self._digest_once(value))

    def _digest_once(self, value: object) -> bytes:
        """Each object is walked once. One that is part of a cycle is afterwards known by the order of its visit."""
        if (known := self._compounds.get(id(value))) is not None:
            _, order, result = known
            if result is None:
                self._oldest_reached = min(self._oldest_reached, order)
            return result or f"visit {order}".encode()
        order, outer_oldest, outer_hash = len(self._compounds), self._oldest_reached, self._hash
        self._compounds[id(value)] = value, order, None
        self._hash, self._oldest_reached = hashlib.sha256(), order + 1
        try:
            self._add_compound(value)
            result = self._hash.digest()
        finally:
            self._hash = outer_hash
        if self._oldest_reached >= order:
            self._compounds[id(value)] = value, order, result
        self._oldest_reached = min(outer_oldest, self._oldest_reached)
        return result

    def _apart(self, value: object) -> bytes:
        """A set's member, with no trace of the members that happened to come before it."""
        met, count = self._met.copy(), len(self._compounds)
        result = self.of(value)
        self._met = met
        while len(self._compounds) > count:
            self._compounds.popitem()
        return result

    def add_all(self, tag: str, values: Iterable[object]) -> None:
        self.write(tag)
        for value in values:
            self.add(value)
        self.write("end")

    def _add_compound(self, value: Any) -> None:
        kind = type(value)
        if kind is list or kind is tuple:
            self.add_all(kind.__name__, value)
        elif kind is dict or kind is types.MappingProxyType:
            self.add_all("dict", list(value.items()))
        elif isinstance(value, set | frozenset):
            self.add_all("set", [kind, *sorted(map(self._apart, value))])
        elif isinstance(value, types.ModuleType):
            self.add_all("module", [value.__name__])
        elif isinstance(value, pathlib.PurePath):  # its pickle differs between versions of Python
            self.add_all("path", [str(value)])
        elif kind is types.CodeType:
            names = value.co_names, value.co_varnames, value.co_freevars, value.co_argcount, value.co_kwonlyargcount
            self.add_all("code", [value.co_code, value.co_consts, names, getattr(value, "co_exceptiontable", b"")])
        elif kind is types.MethodType:
            self.add_all("method", [value.__func__, value.__self__])
        elif isinstance(value, enum.Enum):
            self.add_all("member", [kind, value.name, value.value])
        elif isinstance(value, property | staticmethod | classmethod | functools.cached_property):
            self.add_all(kind.__name__, introspect.functions_in(getattr(value, "func", value)))
        elif kind is types.MemberDescriptorType or kind is types.GetSetDescriptorType:
            self.add_all("descriptor", [value.__name__])
        elif kind.__name__ in _CACHES and hasattr(value, "__wrapped__"):
            self.add_all("wrapper", [kind, value.__wrapped__])
        elif not self._add_array(value):
            self._add_reduced(value)

    def add_code(self, value: type | types.FunctionType) -> None:
        if id(value) in self._met:
            self.write(f"again {self._met[id(value)][0]}")
            return
        self._met[id(value)] = len(self._met), value
        self.add_all("named", [stored_module(value.__module__, value.__qualname__), value.__qualname__])
        if isinstance(value, type):
            if introspect.is_users(value.__module__):
                members = [item for item in sorted(vars(value).items(), key=_first) if item[0] not in _CLASS_NOISE]
                self.add_all("class", [value.__bases__, members])
        elif introspect.is_users(value.__globals__.get("__name__")):
            read = list(introspect.read_by(value))
            self.modules.update([value.__globals__.get("__name__"), *(space.get("__name__") for space, _ in read)])
            self.add_all("function", [value.__code__, _state_of(value), [(name, space[name]) for space, name in read]])
        elif introspect.by_its_name(value) is not value:  # made at run time: by `vmap`, a decorator, a factory
            self.add_all("library function", [value.__code__.co_name, _state_of(value)])

    def _add_array(self, value: Any) -> bool:
        if "numpy" not in sys.modules:
            return False
        from gpupool._code import fingerprint_tensors  # it imports torch

        described = (
            self.shared_by_place and fingerprint_tensors.describe_shared(value)
        ) or fingerprint_tensors.describe(value)
        if described is None:
            return False
        self.add_all("array", [described.kind or type(value), described.facts])
        self.write("bytes", described.data)
        return True

    def _add_reduced(self, value: Any) -> None:
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            self.add_opaque(value, error)
            return
        if isinstance(reduced, str):
            self.add_all("global", [getattr(value, "__module__", None), reduced])
        else:
            self.add_all("reduced", [*reduced[:3], *(items and list(items) for items in reduced[3:5])])

    def add_opaque(self, value: object, error: Exception) -> None:
        """For what will not pickle, all that we know is which object it is."""
        self.add_all("opaque", [type(value), id(value)])


def _state_of(function: types.FunctionType) -> tuple[Any, ...]:
    closure = [introspect.cell_contents(cell) for cell in function.__closure__ or ()]
    return function.__defaults__, function.__kwdefaults__, closure, dict(vars(function))


def _first(item: tuple[str, object]) -> str:
    return item[0]


class CodeDigester(Digester):
    """For telling whether code has been edited. A new lock or file in the place of the old is no edit."""

    def add_opaque(self, value: object, error: Exception) -> None:
        self.add(type(value))


def digest(value: object) -> bytes:
    return Digester().of(value)
