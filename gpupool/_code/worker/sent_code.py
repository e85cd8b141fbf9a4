"""Finding the code that came by value in what a worker holds, and the globals which that code uses."""

import itertools
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpupool._code import reachable
from gpupool._code.introspect import names_in
from gpupool._protocol.code import GlobalName, NamespaceId
from gpupool._serialize import by_value, class_tokens

# A global may hold millions of records. Code is near the top, and the members of a long list are alike.
_MOST_OBJECTS = 50_000
_MOST_MEMBERS = 1000


class SentCode(NamedTuple):
    # Functions, classes and paused generators.
    objects: list[Any]
    globals: set[GlobalName]


def reached_from(roots: Iterable[Any]) -> SentCode:
    """The code in `roots`, in the globals that it uses, and so on."""
    spaces: dict[int, list[NamespaceId]] = {}
    for space, namespace in by_value.sent_namespaces():
        spaces.setdefault(id(namespace), []).append(space)
    found = SentCode([], set())

    def members(obj: Any) -> list[Any]:
        if issubclass(type(obj), type) and obj in class_tokens.received:
            found.objects.append(obj)
            return [*vars(obj).values(), *obj.__bases__]
        held = reachable.members(obj)[:_MOST_MEMBERS]
        if type(obj) is types.FunctionType:
            namespace, code = obj.__globals__, obj.__code__
        elif type(obj) is types.GeneratorType and (frame := obj.gi_frame):
            namespace, code = frame.f_globals, frame.f_code
        else:
            return held
        if id(namespace) in spaces:
            names = names_in(code).globals
            found.objects.append(obj)
            found.globals.update(GlobalName(space, name) for space in spaces[id(namespace)] for name in names)
            held += map(namespace.get, names)
        return held

    for _ in itertools.islice(reachable.walk(roots, members), _MOST_OBJECTS):
        pass
    return found
