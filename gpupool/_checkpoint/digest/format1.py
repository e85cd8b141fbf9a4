"""Format 1's digests: a walk over a value's content that gives the same bytes in every run and every process."""

import contextlib
import copyreg
import dataclasses
import enum
import functools
import hashlib
import io
import pathlib
import types
from collections.abc import ItemsView, Iterable, KeysView, ValuesView
from typing import Any, NamedTuple

from gpupool._checkpoint.digest import arrays, code
from gpupool._code.introspect import by_its_name, is_users
from gpupool._stored_names import stored_module

# The names of the types that count as the function that they wrap: `functools.cache`'s and `per_worker`'s.
_CACHES = ("_lru_cache_wrapper", "Loader")
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_SCALARS = (type(None), bool, float, complex, type(Ellipsis), type(NotImplemented))
# What the interpreter and the standard library leave on a class, which says nothing that the rest does not.
CLASS_NOISE = {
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
    What will not pickle counts by its type, since a new lock or file in the place of the old is no edit.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        # By `id`.
        self._compounds: dict[int, _Visit] = {}
        # The earliest visit with no digest that the present walk has come back to.
        self._oldest_reached = 0
        # By `id`: the order in which each function or class was met, and itself, so that the `id` is not reused.
        self._code_seen: dict[int, tuple[int, object]] = {}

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
        elif kind is code.Named:
            self.add_name(value, *value)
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
            self.add_compound(value)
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

    def add_compound(self, value: Any) -> None:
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
        elif isinstance(value, property | staticmethod | classmethod | functools.cached_property):
            self.add_all(kind.__name__, code.functions_in(getattr(value, "func", value)))
        elif kind is types.MemberDescriptorType or kind is types.GetSetDescriptorType:
            self.add_all("descriptor", [value.__name__])
        elif kind.__name__ in _CACHES and hasattr(value, "__wrapped__"):
            self.add_all("wrapper", [kind, value.__wrapped__])
        elif not self._add_array(value):
            self._add_reduced(value)

    def add_name(self, value: object, module: str, qualname: str) -> bool:
        """Returns whether this is the first time that the function or class is met."""
        if id(value) in self._code_seen:
            order, _ = self._code_seen[id(value)]
            self.write(f"again {order}")
            return False
        self._code_seen[id(value)] = len(self._code_seen), value
        self.add_all("named", [stored_module(module, qualname), qualname])
        return True

    def add_code(self, value: type | types.FunctionType) -> None:
        if not self.add_name(value, value.__module__, value.__qualname__):
            return
        if isinstance(value, type):
            if is_users(value.__module__):
                body = vars(value)
                members = [(name, body[name]) for name in sorted(body) if name not in CLASS_NOISE]
                self.add_all("class", [value.__bases__, members])
        elif is_users(value.__globals__.get("__name__")):
            self.add_all("function", [value.__code__, _state_of(value), code.values_read(value, follows_imports=True)])
        elif by_its_name(value) is not value:  # made at run time: by `vmap`, a decorator, a factory
            self.add_all("library function", [value.__code__.co_name, _state_of(value)])

    def _add_array(self, value: Any) -> bool:
        """Returns False, and adds nothing, unless it is one of NumPy's or torch's values that need special care."""
        described = arrays.describe(value)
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
        except Exception as error:
            self.add_opaque(value, error)
            return
        if isinstance(reduced, str):
            self.add_global(value, reduced)
        else:
            self.add_reduction(_as_first_released(value, reduced))

    def add_reduction(self, reduced: tuple[Any, ...]) -> None:
        """A callable, its arguments and a state; then iterators of a list's items and of a dict's, or None."""
        construction = reduced[:3]
        contents = [items and list(items) for items in reduced[3:5]]
        self.add_all("reduced", [*construction, *contents])

    def add_global(self, value: Any, name: str) -> None:
        """An object that pickles as its name."""
        self.add_all("global", [getattr(value, "__module__", None), name])

    def add_opaque(self, value: Any, error: Exception) -> None:
        self.add(type(value))


class ArgumentDigester(Digester):
    """Digests items and constants. Raises pickle's error for one whose content it cannot see."""

    def add_code(self, value: type | types.FunctionType) -> None:
        if isinstance(value, type):  # editing a method of the items' class leaves them the same items
            own = vars(value).items() if is_users(value.__module__) else ()
            data = sorted((name, field) for name, field in own if not name.startswith("__") and is_plain(field))
            self.add_all("class", [stored_module(value.__module__, value.__qualname__), value.__qualname__, data])
        else:
            super().add_code(value)

    def add_opaque(self, value: Any, error: Exception) -> None:
        content = content_of_unpicklable(value)
        if content is None:
            raise error
        self.add_all("unpicklable", [type(value).__name__, content])


def _as_first_released(value: object, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Each field that our own dataclasses have gained has a default, and does not count while it has that value."""
    if not (str(type(value).__module__).startswith("gpupool.") and dataclasses.is_dataclass(value)):
        return reduced
    if len(reduced) < 3 or type(reduced[2]) is not dict:
        return reduced
    defaults = {field.name: field.default for field in dataclasses.fields(value)}
    state = {name: field for name, field in reduced[2].items() if field is not defaults.get(name, dataclasses.MISSING)}
    return *reduced[:2], state, *reduced[3:]


def content_of_unpicklable(value: Any) -> tuple[Any, ...] | None:
    """What stands for something that pickle refuses, but that can be sent to a worker."""
    if isinstance(value, KeysView | ValuesView | ItemsView):
        return tuple(value)
    if isinstance(value, memoryview):
        return value.format, value.shape, value.tobytes()
    if isinstance(value, io.IOBase) and isinstance(name := getattr(value, "name", None), str | bytes):
        with contextlib.suppress(OSError, ValueError):
            if not value.writable():  # a log's position differs in every run
                return name, getattr(value, "encoding", None), value.tell()
    return None


def is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (type(value) is tuple and _PLAIN.issuperset(map(type, value)))


def _state_of(function: types.FunctionType) -> tuple[Any, ...]:
    return function.__defaults__, function.__kwdefaults__, code.closure_of(function), dict(vars(function))
