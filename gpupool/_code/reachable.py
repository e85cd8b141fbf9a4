"""Walking what a value holds, to find the code in it. It follows the garbage collector's links."""

import concurrent.futures
import gc
import io
import itertools
import logging
import operator
import pathlib
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from gpupool._serialize.encode import ATOMS

# These lead to the whole process, and are not what their holder is made of.
_CLOSED = (
    types.ModuleType,
    types.FrameType,
    types.TracebackType,
    io.IOBase,
    logging.Logger,
    concurrent.futures.Executor,
    concurrent.futures.Future,
)
_PLAIN_CONTAINERS = {dict, list, tuple}
_DATA = ATOMS | {torch.Tensor, pathlib.PosixPath, pathlib.WindowsPath}
_RECORDS_AT_ONCE = 1024
_MEMBERS_OF_A_RECORD = 100
# In members. It ends a short cycle soon.
_COST_OF_A_LEVEL = 1000


def members(obj: Any) -> list[Any]:
    """What `obj` holds, but for a function's globals and the members of a class."""
    kind = type(obj)
    if kind is types.FunctionType:
        return [obj.__closure__, obj.__defaults__, obj.__kwdefaults__, obj.__dict__]
    if kind is dict:
        is_namespace = "__builtins__" in obj
        return [] if is_namespace else gc.get_referents(obj)
    return gc.get_referents(obj) if _is_open(kind) else []


def _is_open(kind: type) -> bool:
    is_machinery = str(kind.__module__).startswith("gpupool.") and not any("__call__" in vars(c) for c in kind.__mro__)
    return not (is_machinery or issubclass(kind, (type, *_CLOSED)))


def walk(roots: Iterable[Any], members_of: Callable[[Any], Iterable[Any]] = members) -> Iterator[Any]:
    """Each object that could hold code, once, and the nearest first."""
    seen: set[int] = set()
    queue = list(filter(gc.is_tracked, roots))
    for obj in queue:  # it grows meanwhile
        if id(obj) not in seen:
            seen.add(id(obj))
            yield obj
            queue += filter(gc.is_tracked, members_of(obj))


def code_in(roots: Iterable[Any], members_of_code: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Each function and class in `roots`, once. Those may be a million records, so it runs no Python for each."""
    seen: set[int] = set()
    remaining = iter(roots)
    while chunk := list(itertools.islice(remaining, _RECORDS_AT_ONCE)):
        yield from _code_by_level(chunk, members_of_code, seen)


def _code_by_level(level: list[Any], members_of_code: Callable[[Any], Iterable[Any]], seen: set[int]) -> Iterator[Any]:
    # Plain containers are opened without asking whether they have been, until they prove to be shared or in a cycle.
    unchecked_members_left = _MEMBERS_OF_A_RECORD * len(level)
    while level:
        level = _holders(level)
        kinds = set(map(type, level))
        if kinds <= _PLAIN_CONTAINERS and unchecked_members_left > 0:
            unchecked_members_left -= sum(map(len, level)) + _COST_OF_A_LEVEL
            if unchecked_members_left > 0:
                level = gc.get_referents(*level)
            continue
        level = _take_unseen(level, seen)
        code_kinds = {kind for kind in kinds if kind is types.FunctionType or issubclass(kind, type)}
        code = _of_kinds(level, code_kinds, kinds)
        yield from code
        level = _open_all(level, kinds - code_kinds, kinds)
        for one in code:
            level += members_of_code(one)


def _holders(objects: list[Any]) -> list[Any]:
    """Those that could hold code. The collector tracks no array of objects, nor a dict or tuple of those."""
    kinds = set(map(type, objects))
    holders = list(filter(gc.is_tracked, _of_kinds(objects, kinds - _PLAIN_CONTAINERS - _DATA, kinds)))
    holders += _of_kinds(objects, kinds & _PLAIN_CONTAINERS, kinds)
    return holders + [one for one in _of_kinds(objects, kinds & {np.ndarray}, kinds) if one.dtype.hasobject]


def _open_all(objects: list[Any], wanted: set[type], present: set[type]) -> list[Any]:
    """What the objects of the wanted kinds hold."""
    dicts = _of_kinds(objects, wanted & {dict}, present)
    if any(map(operator.contains, dicts, itertools.repeat("__builtins__"))):
        dicts = list(filter(members, dicts))
    found = gc.get_referents(*dicts, *_of_kinds(objects, set(filter(_is_open, wanted - {dict})), present))
    for array in _of_kinds(objects, wanted & {np.ndarray}, present):
        found += array.ravel().tolist()
    return found


def _take_unseen(objects: list[Any], seen: set[int]) -> list[Any]:
    unseen = dict(zip(map(id, objects), objects, strict=True))
    for key in seen.intersection(unseen):
        del unseen[key]
    seen.update(unseen)
    return list(unseen.values())


def _of_kinds(objects: list[Any], wanted: set[type], present: set[type]) -> list[Any]:
    if wanted == present:
        return objects
    return list(itertools.compress(objects, map(wanted.__contains__, map(type, objects)))) if wanted else []
