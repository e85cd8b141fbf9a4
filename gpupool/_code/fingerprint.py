"""A digest of a value's content, the same in every run and every process.

A pickle is no such thing: it depends on which equal objects happen to be one object, on the order
of sets, and on where in a file a function stands.

These digests are for caches, and are never stored, so they are free to change. Checkpoints have their own.
"""

import copyreg
import enum
import functools
import hashlib
import io
import os
import pathlib
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpupool._code import introspect
from gpupool._internals import of_compile

# The names of the types that count as the function that they wrap: `functools.cache`'s and `per_worker`'s.
_CACHES = ("_lru_cache_wrapper", "Loader")
_VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
_WEAK_CONTAINERS = weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet
_SCALARS = (type(None), bool, float, complex, type(Ellipsis), type(NotImplemented))
# What the interpreter and the standard library leave on a class, which says nothing that the rest does not.
_CLASS_NOISE = {
    "__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "__firstlineno__", "_abc_impl",
    "__dataclass_fields__", "__dataclass_params__", "__annotations__", "__annotate_func__", "__annotations_cache__",
}  # fmt: skip


class _Visit(NamedTuple):
    """A digester's record of a compound: any value but a scalar, a function or a class."""

    # Held, so that its `id` is not reused.
    value: object
    order: int
    # None while it is being walked, and for good if it refers to something that still was: it is then inside a cycle.
    digest: bytes | None


class Digester:
    """Walks values and hashes what it finds.

    The user's functions and classes count by their code and all that it reads. A library's count by name.
    Data from `share` and memory-mapped files count by where they are, and not by their bytes.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        # By `id`.
        self._compounds: dict[int, _Visit] = {}
        # The earliest visit with no digest that the present walk has come back to.
        self._oldest_reached = 0
        # By `id`: the order in which each function or class was met, and itself, so that the `id` is not reused.
        self._code_seen: dict[int, tuple[int, object]] = {}
        # The user's modules whose code or globals have counted.
        self.modules: set[object] = set()

    def of(self, value: object) -> bytes:
        """The digest of `value`. It may be called in the middle of a walk."""
        outer = self._hash
        self._hash = hashlib.sha256()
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
        known = self._compounds.get(id(value))
        if known is not None:
            if known.digest is not None:
                return known.digest
            self._oldest_reached = min(self._oldest_reached, known.order)
            return f"visit {known.order}".encode()
        order = len(self._compounds)
        self._compounds[id(value)] = _Visit(value, order, None)
        outer_hash = self._hash
        outer_oldest = self._oldest_reached
        self._hash = hashlib.sha256()
        self._oldest_reached = order + 1
        try:
            self._add_compound(value)
            result = self._hash.digest()
        finally:
            self._hash = outer_hash
        if self._oldest_reached >= order:
            self._compounds[id(value)] = _Visit(value, order, result)
        self._oldest_reached = min(outer_oldest, self._oldest_reached)
        return result

    def _digest_member(self, value: object) -> bytes:
        """A set's member, with no trace of the members that happened to come before it."""
        code_seen = self._code_seen.copy()
        count = len(self._compounds)
        result = self.of(value)
        self._code_seen = code_seen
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
            self.add_all("set", [kind, *sorted(map(self._digest_member, value))])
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
        elif isinstance(value, property):
            self.add_all("property", [value.fget, value.fset, value.fdel])
        elif isinstance(value, staticmethod | classmethod):
            self.add_all(kind.__name__, [value.__func__])
        elif isinstance(value, functools.cached_property):
            self.add_all("cached_property", [value.func])
        elif kind in _VIEWS:
            self.add_all(kind.__name__, list(value))
        elif kind is memoryview:
            self.add_all("memoryview", [value.format, value.shape, value.tobytes()])
        elif kind is object:  # a sentinel, whose pickle is that of every other
            self.add_opaque(value)
        elif kind is types.MemberDescriptorType or kind is types.GetSetDescriptorType:
            self.add_all("descriptor", [value.__name__])
        elif kind.__name__ in _CACHES and hasattr(value, "__wrapped__"):
            self.add_all("wrapper", [kind, value.__wrapped__])
        elif not self._add_array(value):
            self._add_reduced(value)

    def add_code(self, value: type | types.FunctionType) -> None:
        if id(value) in self._code_seen:
            order, _ = self._code_seen[id(value)]
            self.write(f"again {order}")
            return
        self._code_seen[id(value)] = len(self._code_seen), value
        self.add_all("named", [value.__module__, value.__qualname__])
        if isinstance(value, type):
            if introspect.is_users(value.__module__):
                body = vars(value)
                members = [(name, body[name]) for name in sorted(body) if name not in _CLASS_NOISE]
                self.add_all("class", [value.__bases__, members])
        elif introspect.is_users(value.__globals__.get("__name__")):
            read = list(introspect.read_by(value))
            self.modules.add(value.__globals__.get("__name__"))
            self.modules.update(namespace.get("__name__") for namespace, _ in read)
            values_read = [(name, namespace[name]) for namespace, name in read]
            self.add_all("function", [value.__code__, _state_of(value), values_read])
        elif introspect.is_users(value.__module__) and hasattr(value, "__wrapped__"):
            self.modules.add(value.__module__)
            self.add_all("decorated", [value.__code__.co_name, value.__wrapped__, _options_of_decorator(value)])
        elif introspect.is_users(value.__module__) or introspect.by_its_name(value) is not value:
            # It was made at run time: by `vmap`, a factory, or a decorator that leaves no `__wrapped__`.
            self.add_all("library function", [value.__code__.co_name, _state_of(value)])

    def _add_array(self, value: Any) -> bool:
        """Returns False, and adds nothing, unless it is one of NumPy's or torch's values that need special care."""
        if "numpy" not in sys.modules:
            return False
        from gpupool._code import fingerprint_tensors  # it imports torch

        described = fingerprint_tensors.describe_shared(value) or fingerprint_tensors.describe(value)
        if described is None:
            return False
        self.add_all("array", [described.kind or type(value), described.facts])
        self.write("bytes", described.data)
        return True

    def _add_reduced(self, value: Any) -> None:
        """Any other object counts by what pickle would save of it."""
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            self.add_opaque(value)
            self.add(_wrapped_by(value))
            return
        if isinstance(reduced, str):
            self.add_all("global", [getattr(value, "__module__", None), reduced, _wrapped_by(value)])
        else:
            # A callable, its arguments and a state; then iterators of a list's items and of a dict's, or None.
            construction = reduced[:3]
            contents = [items and list(items) for items in reduced[3:5]]
            self.add_all("reduced", [*construction, *contents])

    def add_opaque(self, value: object) -> None:
        """For what will not pickle, all that we know is which object it is. That holds only while it lives."""
        self.add_all("opaque", [type(value), id(value)])


def _state_of(function: types.FunctionType) -> tuple[Any, ...]:
    closure = [introspect.cell_contents(cell) for cell in function.__closure__ or ()]
    return function.__defaults__, function.__kwdefaults__, closure, dict(vars(function))


def _wrapped_by(value: object) -> object:
    return getattr(value, "__dict__", {}).get("__wrapped__") if callable(value) else None


def _options_of_decorator(wrapper: types.FunctionType) -> list[Any]:
    """What a library's wrapper holds, without what changes as it is called or each time that it is made."""
    home = str(wrapper.__globals__.get("__name__"))
    if home.startswith("gpupool.") or of_compile.uncompiled(wrapper) is not wrapper:
        return []
    if home == "functools" and "registry" in vars(wrapper):  # `singledispatch`
        return [vars(wrapper)["registry"]]
    options = []
    for value in introspect.closure_values(wrapper):
        if type(value).__name__ == "autocast":  # each use leaves the modes that it found
            options.append({name: field for name, field in vars(value).items() if not name.startswith("prev")})
        elif not isinstance(value, _WEAK_CONTAINERS):
            options.append(value)
    return options


class CodeDigester(Digester):
    """For telling whether code has been edited. A new lock, or the same file opened again, is no edit."""

    def add_opaque(self, value: object) -> None:
        name = getattr(value, "name", None) if isinstance(value, io.IOBase) else None
        self.add_all("opaque", [type(value), name if isinstance(name, str | bytes) else None])


# By `id`: the random token of each opaque object that a key has mentioned, and a weak reference to it. One that allows
# none is kept alive instead. Either way no later object inherits its token.
_tokens: dict[int, tuple[bytes, object]] = {}


class KeyDigester(Digester):
    """For a key that outlives the value that it was made from."""

    def add_opaque(self, value: object) -> None:
        address = id(value)
        if address not in _tokens:
            keeper: object
            try:
                keeper = weakref.ref(value, functools.partial(_tokens.pop, address))
            except TypeError:
                keeper = value
            _tokens.setdefault(address, (os.urandom(16), keeper))
        token, _ = _tokens[address]
        self.write("opaque", token)


def digest(value: object) -> bytes:
    return Digester().of(value)
