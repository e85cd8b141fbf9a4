"""Walking what a value holds, to find the code in it. It follows the garbage collector's links."""

import concurrent.futures
import gc
import io
import logging
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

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


def members(obj: Any) -> list[Any]:
    """What `obj` holds, but for a function's globals and the members of a class."""
    kind = type(obj)
    if kind is types.FunctionType:
        return [obj.__closure__, obj.__defaults__, obj.__kwdefaults__, obj.__dict__]
    if kind is dict:
        is_namespace = "__builtins__" in obj
        return [] if is_namespace else gc.get_referents(obj)
    is_machinery = str(kind.__module__).startswith("gpupool.") and not callable(obj)
    return [] if is_machinery or issubclass(kind, (type, *_CLOSED)) else gc.get_referents(obj)


def walk(roots: Iterable[Any], members_of: Callable[[Any], Iterable[Any]] = members) -> Iterator[Any]:
    """Each object that could hold code, once, and the nearest first."""
    seen: set[int] = set()
    queue = list(filter(gc.is_tracked, roots))
    for obj in queue:  # it grows meanwhile
        if id(obj) not in seen:
            seen.add(id(obj))
            yield obj
            queue += filter(gc.is_tracked, members_of(obj))
