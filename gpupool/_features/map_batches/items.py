"""Where the items of `map_batches` come from: sequences, datasets, tables and any other iterable."""

import contextlib
import copy
import itertools
import os
import pathlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from gpupool._serialize import nested
from gpupool._serialize.encode import ATOMS

_WALKER = nested.Walker(sequences=(list, tuple), mappings=dict, opens_dataclasses=True)
_IMMUTABLE = ATOMS | {pathlib.PosixPath, pathlib.WindowsPath}
_ROWS_AT_ONCE = 1024
_DEEPEST = 16


def _is_a(value: object, module: str, *names: str) -> bool:
    """It imports nothing."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _is_dataset(items: Any) -> bool:
    """Whether it is a map-style one, which does its work as it is indexed."""
    kind = type(items)
    if not (hasattr(kind, "__getitem__") and hasattr(kind, "__len__")) or isinstance(
        items, torch.utils.data.IterableDataset
    ):
        return False
    return (
        isinstance(items, torch.utils.data.Dataset)
        or _is_a(items, "datasets", "Dataset")
        or not hasattr(kind, "__iter__")
    )


def _rows_of_table(table: Any) -> Iterator[dict[Any, Any]] | None:
    starts = range(0, sys.maxsize, _ROWS_AT_ONCE)
    if _is_a(table, "pandas", "DataFrame"):
        if not table.columns.is_unique:
            raise ValueError("two columns of this DataFrame have one name, so its rows cannot be dicts")
        slices = (table.iloc[start : start + _ROWS_AT_ONCE].to_dict("records") for start in starts)
    elif _is_a(table, "pyarrow", "Table", "RecordBatch"):
        slices = (table.slice(start, _ROWS_AT_ONCE).to_pylist() for start in starts)
    elif _is_a(table, "pyarrow", "Array", "ChunkedArray"):
        slices = (table[start : start + _ROWS_AT_ONCE].to_pylist() for start in starts)
    elif _is_a(table, "polars", "DataFrame"):
        slices = (table.slice(start, _ROWS_AT_ONCE).to_dicts() for start in starts)
    else:
        return None
    return itertools.chain.from_iterable(itertools.takewhile(bool, slices))


def own_copy(value: Any, copy_other: Callable[[Any], Any] = lambda other: other) -> Any:
    """For a value whose maker may refill it before it is sent: a copy of its containers, tensors and arrays."""
    if type(value) in _IMMUTABLE:
        return value
    if type(value) is dict and _IMMUTABLE.issuperset(map(type, value.values())):
        return value.copy()
    try:
        return _copy(value, copy_other, _DEEPEST)
    except RecursionError:  # it may refer to itself
        with contextlib.suppress(Exception):
            return copy_other(value)
    except Exception:  # pickling it will say what is wrong, for this item alone
        pass
    return value


def _copy(value: Any, copy_other: Callable[[Any], Any], depth: int) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is list and _IMMUTABLE.issuperset(map(type, value)):
        return value.copy()
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy("K") if value.flags.writeable or type(value.base) is not bytes else value
    if isinstance(value, torch.Tensor) and not vars(value):  # `deepcopy` would copy all that lies under a view
        return value.detach().clone()
    members = None if _is_more_than_a_tuple(value) else _WALKER.items(value)
    if members is None:
        return copy_other(value)
    if not depth:
        raise RecursionError
    copies = {key: _copy(member, copy_other, depth - 1) for key, member in members.items()}
    return nested.restore_tuple(kind, copies.values()) if isinstance(value, tuple) else _WALKER.copy_with(value, copies)


def _is_more_than_a_tuple(value: object) -> bool:
    """Whether it is a tuple that may hold more than its members, as a file's status does."""
    if not isinstance(value, tuple) or type(value) is tuple:
        return False
    return not nested.is_named_tuple(value) or bool(getattr(value, "__dict__", None))


class Items:
    """One call's items, for the reader's thread. A dataset's are its indices."""

    def __init__(self, items: Any) -> None:
        if isinstance(items, str | bytes | bytearray | os.PathLike):
            raise TypeError(
                f"items is one {type(items).__name__}, and map_batches needs many. Pass a list, or a folder's files: "
                "sorted(Path(folder).iterdir())"
            )
        if _is_a(items, "datasets", "DatasetDict", "IterableDatasetDict"):
            raise TypeError(f"items is a {type(items).__name__}. Pass one of its splits: {list(items)}")
        rows = _rows_of_table(items)
        self.dataset = items if rows is None and _is_dataset(items) else None
        self.likely_count: int | None = None
        with contextlib.suppress(Exception):  # a `DataLoader` has the method, and may not have the answer
            self.likely_count = len(items)
        # What the iterator raised. It comes after the results of the items before it.
        self.error: Exception | None = None
        self.is_over = False
        self._iterator = rows or self._iterate(items)

    def _iterate(self, items: Any) -> Iterator[Any]:
        if self.dataset is not None:
            return iter(range(len(items)))
        if isinstance(items, torch.Tensor) and items.ndim:  # iterating over it would make all of its rows at once
            return map(items.detach().__getitem__, range(len(items)))
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise TypeError(f"items must be an iterable, a dataset or a table, not {items!r}")
        if type(items) is list:
            return iter(items.copy())
        if isinstance(items, tuple | range | np.ndarray):
            return iter(items)
        return map(own_copy, items, itertools.repeat(copy.deepcopy))

    def stop(self, error: Exception) -> None:
        self.error = error
        self.is_over = True

    def take(self, count: int) -> list[Any]:
        """Fewer only at the end."""
        taken: list[Any] = []
        try:
            taken.extend(itertools.islice(self._iterator, count))
        except Exception as error:
            self.error = error
        if len(taken) < count:
            self.is_over = True
            self._iterator = iter(())
        return taken
