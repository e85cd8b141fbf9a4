"""Noticing tasks that draw from a captured random generator. Each copy of it gives the same numbers."""

import functools
import hashlib
import pickle
import random
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from gpupool._code import bytecode, introspect
from gpupool._code.worker import sent_code
from gpupool._serialize import class_tokens
from gpupool._serialize.by_value import WithConstants

_MOST_OBJECTS = 10_000
_WAYS_TO_SEED = {
    np.random.Generator: "np.random.default_rng([seed, item_index])",
    np.random.RandomState: "np.random.RandomState([seed, item_index])",
    random.Random: "random.Random(seed + item_index)",
    torch.Generator: "torch.Generator().manual_seed(seed + item_index)",
}


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.bit_generator.state)


def _members(path: str, obj: Any) -> Iterator[tuple[str, Any]]:
    """What `obj` holds, each with what the user would call it."""
    if isinstance(obj, types.FunctionType):
        yield from zip(obj.__code__.co_freevars, introspect.closure_values(obj), strict=False)
        parameters = obj.__code__.co_varnames[: obj.__code__.co_argcount]
        yield from zip(reversed(parameters), reversed(obj.__defaults__ or ()), strict=False)
        yield from (obj.__kwdefaults__ or {}).items()
    elif isinstance(obj, functools.partial):
        yield from obj.keywords.items()
        yield f"{path}.args", obj.args
        yield path, obj.func
    elif isinstance(obj, WithConstants):
        yield from (("itertools.repeat(...)", value) for value in obj.constants.values())
        yield path, obj.function
    elif isinstance(obj, types.MethodType | types.BuiltinMethodType):
        yield type(obj.__self__).__name__, obj.__self__
    elif isinstance(obj, dict):
        yield from ((f"{path}[{key!r}]", value) for key, value in obj.items())
    elif isinstance(obj, list | tuple):
        yield from ((f"{path}[{index}]", value) for index, value in enumerate(obj))
    if not isinstance(obj, type | types.ModuleType) or obj in class_tokens.received:
        yield from ((f"{path}.{name}", value) for name, value in getattr(obj, "__dict__", {}).items())


def _name_of(generator: object, holders: dict[str, Any]) -> str | None:
    queue = list(holders.items())
    seen = set()
    for path, obj in queue:  # it grows meanwhile
        if obj is generator:
            return path
        if id(obj) not in seen and len(queue) < _MOST_OBJECTS:
            seen.add(id(obj))
            queue += _members(path, obj)
    return None


def _is_seeded_by(roots: list[Any]) -> bool:
    """A new state is no sign of a draw if the code sets the state itself."""
    functions = [function for root in roots for function in introspect.functions_in(getattr(root, "func", root))]
    functions += [obj for obj in sent_code.reached_from(roots).objects if type(obj) is types.FunctionType]
    return any(bytecode.seeds_a_generator(function.__code__) for function in functions)


class Draw(NamedTuple):
    """A task has advanced a captured generator. That is a mistake once a second task has."""

    name: str
    warning: str
    # The same in every worker, for one generator of the caller's in one state.
    source: tuple[int, bytes]


class WatchedGenerator:
    """A generator that came from the caller, and its state after the last task."""

    def __init__(self, generator: Any, callers_id: int, name: str) -> None:
        self._generator = generator
        self._name = name
        self._state = _state(generator)
        self._source = callers_id, hashlib.sha256(self._state).digest()
        self._reports_left = 2

    def check(self, code: list[Any], is_last: bool) -> Draw | None:
        """`code` holds what the task has run. With `is_last`, no draw is reported after this one."""
        if not self._reports_left or (state := _state(self._generator)) == self._state:
            return None
        self._state = state
        if _is_seeded_by(code):
            self._reports_left = 0
            return None
        self._reports_left = 0 if is_last else self._reports_left - 1
        way = next(way for kind, way in _WAYS_TO_SEED.items() if isinstance(self._generator, kind))
        warning = (
            f"tasks draw from the captured random generator `{self._name}`. Each worker has its own copy, which starts "
            "where the caller's stands and never advances it, so tasks can get the same numbers. "
            f"Seed each item instead: make a generator in the task with {way}, or pass each task its own."
        )
        return Draw(self._name, warning, self._source)


def watch(arrived: list[tuple[Any, int]], holders: dict[str, Any]) -> list[WatchedGenerator]:
    """Those of the generators that `holders` have captured. The others are arguments."""
    names = [_name_of(generator, holders) for generator, _ in arrived]
    return [WatchedGenerator(*one, name) for one, name in zip(arrived, names, strict=True) if name is not None]
