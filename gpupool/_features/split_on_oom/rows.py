"""Cutting nested arguments along their first dimension, and joining nested results."""

import copy
import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

_ARRAYS = (torch.Tensor, np.ndarray)


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _like(model: Any, children: dict[Any, Any]) -> Any:
    if isinstance(model, tuple):
        kind: Any = type(model)
        return kind(*children.values()) if hasattr(model, "_fields") else kind(children.values())
    result = copy.copy(model)
    for key, child in children.items():
        if isinstance(model, MutableMapping | list):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, _ARRAYS):
        if value.ndim:
            yield value
    else:
        for child in (_children(value) or {}).values():
            yield from _arrays(child)


def _is_column(value: Any, length: int) -> bool:
    """A list with an entry for each row, as opposed to a list of outputs that each have all the rows."""
    return type(value) is list and len(value) == length and not any(len(a) == length for a in _arrays(value))


class Batch:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call = args, kwargs
        arrays = list(_arrays(self._call))
        lists = [value for value in (*args, *kwargs.values()) if type(value) is list]
        self.length = len((arrays or lists or [()])[0])
        self.row_shapes = [(array.shape[1:], array.dtype) for array in arrays if len(array) == self.length]

    def slice(self, start: int, end: int) -> Any:
        def cut(value: Any) -> Any:
            if isinstance(value, _ARRAYS):
                return value[start:end] if value.ndim and len(value) == self.length else value
            if _is_column(value, self.length):
                return value[start:end]
            children = _children(value)
            return _like(value, {key: cut(child) for key, child in children.items()}) if children else value

        return cut(self._call)


def has_rows(value: Any, count: int) -> bool:
    if isinstance(value, _ARRAYS):
        return value.ndim > 0 and len(value) == count
    if _is_column(value, count):
        return True
    children = [child for child in (_children(value) or {}).values() if child is not None]
    return bool(children) and all(has_rows(child, count) for child in children)


def join(pieces: list[Any], counts: list[int]) -> Any:
    """Each piece has passed `has_rows` for its count."""
    first = pieces[0]
    if isinstance(first, _ARRAYS):
        return torch.cat(pieces) if isinstance(first, torch.Tensor) else np.concatenate(pieces)
    if all(map(_is_column, pieces, counts)):
        return [row for piece in pieces for row in piece]
    if first is None:
        return None
    parts = [_children(piece) or {} for piece in pieces]
    return _like(first, {key: join([part[key] for part in parts], counts) for key in parts[0]})
