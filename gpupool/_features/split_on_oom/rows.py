"""Cutting nested arguments along their first dimension, and joining nested results."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

from gpupool._serialize.nested import Walker

_ARRAYS = (torch.Tensor, np.ndarray)
_WALKER = Walker(sequences=(list, tuple), mappings=MutableMapping, opens_dataclasses=True)


def _arrays(value: Any) -> Iterator[Any]:
    """Every tensor and array in `value` that has a first dimension."""
    if isinstance(value, _ARRAYS):
        if value.ndim:
            yield value
    else:
        for member in _WALKER.members(value) or ():
            yield from _arrays(member)


def _is_column(value: Any, length: int) -> bool:
    """A list with an entry for each row, as opposed to a list of outputs that each have all the rows."""
    return type(value) is list and len(value) == length and not any(len(array) == length for array in _arrays(value))


class Batch:
    """The arguments of one call, seen as `length` rows. Whatever has another length is given whole to every piece."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call = args, kwargs
        arrays = list(_arrays(self._call))
        lists = [value for value in (*args, *kwargs.values()) if type(value) is list]
        candidates = arrays or lists
        self.length = len(candidates[0]) if candidates else 0
        self.row_shapes = [(array.shape[1:], array.dtype) for array in arrays if len(array) == self.length]

    def slice(self, start: int, end: int) -> Any:
        """The `args` and `kwargs` for these rows."""
        if end - start == self.length:
            return self._call

        def cut(value: Any) -> Any:
            if isinstance(value, _ARRAYS):
                return value[start:end] if value.ndim and len(value) == self.length else value
            if _is_column(value, self.length):
                return value[start:end]
            if items := _WALKER.items(value):
                return _WALKER.copy_with(value, {key: cut(member) for key, member in items.items()})
            return value

        return cut(self._call)


def has_rows(value: Any, count: int) -> bool:
    """Whether every output in `value` has `count` rows, so that it can be joined to others."""
    if isinstance(value, _ARRAYS):
        return value.ndim > 0 and len(value) == count
    if _is_column(value, count):
        return True
    members = [member for member in _WALKER.members(value) or () if member is not None]
    return bool(members) and all(has_rows(member, count) for member in members)


def join(pieces: list[Any], counts: list[int]) -> Any:
    """One result from those of the pieces. Each has passed `has_rows` for its count."""
    first = pieces[0]
    if isinstance(first, _ARRAYS):
        return torch.cat(pieces) if isinstance(first, torch.Tensor) else np.concatenate(pieces)
    if all(map(_is_column, pieces, counts)):
        return [row for piece in pieces for row in piece]
    if first is None:
        return None
    opened = [_WALKER.items(piece) or {} for piece in pieces]
    return _WALKER.copy_with(first, {key: join([items[key] for items in opened], counts) for key in opened[0]})
