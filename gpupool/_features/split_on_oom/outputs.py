"""Joining the results of a batch's pieces, and comparing a row of the whole with that row run alone."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpupool._features.split_on_oom import containers, names, tables
from gpupool._features.split_on_oom.containers import FEW, WALKER, arrays_in, is_sequence
from gpupool._features.split_on_oom.names import Path

# Kernels round differently at another batch size. These are shares of a row's largest value.
_TOLERANCE = 0.002
_HALF_PRECISION_TOLERANCE = 0.03


class CannotJoin(Exception):
    """The results are not the rows of one whole. The text says which output, and why."""


def joiner(pieces: list[Any], counts: list[int], like: set[type], path: Path = ("result",)) -> Callable[[], Any]:
    """Check that results of `counts` rows can be joined, and return a function that does it.

    `like` has the classes of the columns that were cut. It decides where a list fits both as rows and as fields.
    """
    first = pieces[0]
    name = names.dotted(path)
    if len({_kind(piece) for piece in pieces}) > 1:
        raise CannotJoin(f"{name} is of different types in different pieces: {_distinct(map(_kind, pieces))}")
    if tables.is_table(first):
        for piece, count in zip(pieces, counts, strict=True):
            if tables.length(piece) != count:
                raise CannotJoin(f"{name} has {tables.length(piece)} rows for a piece of {count}")
        if len({tables.width(piece) for piece in pieces}) > 1:
            widths = _distinct(map(tables.width, pieces))
            raise CannotJoin(f"{name} has different widths in different pieces, {widths}: give it a fixed width")
        return functools.partial(tables.concatenate, pieces)
    if first is None and len(path) > 1:
        return lambda: None
    if not is_sequence(first) or list(map(len, pieces)) != counts:
        return _fields_joiner(pieces, counts, like, path)
    if len(set(counts)) == 1 and type(first) not in like:
        # As many members as rows in every piece: that may be chance.
        try:
            return _fields_joiner(pieces, counts, like, path)
        except CannotJoin:
            if isinstance(first, tuple) and counts[0] == 1 and list not in like:
                raise
    return lambda: type(first)(row for piece in pieces for row in piece)


def _fields_joiner(pieces: list[Any], counts: list[int], like: set[type], path: Path) -> Callable[[], Any]:
    """For containers each of whose members has all the rows."""
    first = pieces[0]
    name = names.dotted(path)
    opened = [WALKER.items(piece) or {} for piece in pieces]
    if WALKER.members(first) is None or (len(path) == 1 and all(member is None for member in opened[0].values())):
        raise CannotJoin(f"{name} is one {type(first).__name__}, without a row for each input row")
    if any(items.keys() != opened[0].keys() for items in opened):
        raise CannotJoin(f"{name} has different members in different pieces, and not one for each input row")
    joiners = {key: joiner([items[key] for items in opened], counts, like, (*path, key)) for key in opened[0]}
    encodings = [encoding for piece in pieces for encoding in containers.encodings_of(piece) or ()]
    return lambda: containers.rebuild(first, {key: join() for key, join in joiners.items()}, encodings or None)


def _kind(value: Any) -> str:
    """Its class, except that Arrow's class for an array depends on the values in it."""
    kind = type(value)
    return "Array" if kind.__module__.startswith("pyarrow") and kind.__name__.endswith("Array") else kind.__name__


def _distinct(values: Any) -> str:
    return " and ".join(map(str, list(dict.fromkeys(values))[:2]))


def may_match_by_chance(result: Any, count: int) -> bool:
    """Whether `count` shows in the result where it could be something other than the number of rows."""
    if tables.is_table(result):
        return tables.is_array(result) and count in tables.width(result)
    if is_sequence(result) and len(result) == count:
        return count <= FEW or isinstance(result, tuple) or any(count in array.shape for array in arrays_in(result))
    return any(may_match_by_chance(member, count) for member in WALKER.members(result) or ())


def has_row(whole: Any, index: int, alone: Any) -> bool:
    """Whether `alone`, the result of one row, is what `whole`, the result of several, has at `index`."""
    if tables.is_table(whole):
        return is_close(tables.take(whole, index, index + 1), alone)
    if is_sequence(whole) and is_sequence(alone) and len(whole) > len(alone) == 1:
        return is_close(whole[index], alone[0])
    return _members_match(whole, alone, lambda first, second: has_row(first, index, second))


def is_close(first: Any, second: Any) -> bool:
    """Whether two values are equal but for rounding."""
    if isinstance(first, torch.Tensor | np.ndarray) and isinstance(second, torch.Tensor | np.ndarray):
        if first.shape != second.shape:
            return False
        if "float" in str(first.dtype) or "complex" in str(first.dtype):
            return _numbers_are_close(first, second)
        return is_close(first.tolist(), second.tolist())
    if tables.is_table(first) and tables.is_table(second):
        return is_close(tables.to_python(first), tables.to_python(second))
    if isinstance(first, float | np.floating) and isinstance(second, float | np.floating):
        return math.isclose(first, second, rel_tol=_TOLERANCE) or (math.isnan(first) and math.isnan(second))
    return _members_match(first, second, is_close)


def _numbers_are_close(*arrays: Any) -> bool:
    first, second = (array.detach().cpu() if torch.is_tensor(array) else torch.tensor(array.copy()) for array in arrays)
    tolerance = _HALF_PRECISION_TOLERANCE if first.element_size() <= 2 else _TOLERANCE
    finite = first[first.isfinite()]
    largest = float(finite.abs().max()) if finite.numel() else 0.0
    return torch.allclose(first, second.to(first.dtype), rtol=0, atol=tolerance * largest, equal_nan=True)


def _members_match(first: Any, second: Any, match: Callable[[Any, Any], bool]) -> bool:
    firsts = WALKER.items(first)
    seconds = WALKER.items(second)
    if firsts is not None and seconds is not None:
        return firsts.keys() == seconds.keys() and all(match(firsts[key], seconds[key]) for key in firsts)
    try:
        return first is second or bool(first == second)
    except Exception:  # a user's `__eq__`, or an array beside something that is none
        return False
