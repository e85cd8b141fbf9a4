"""Values whose first dimension is their rows: tensors, arrays, and pandas' and Arrow's types. Here all are "tables".

A library that the user has not imported cannot have made a value, so none is imported here.
"""

import sys
from typing import Any

import numpy as np
import torch


def _is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series | pandas.Index)


def _is_arrow(value: Any) -> bool:
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(value, arrow.Table | arrow.RecordBatch | arrow.Array | arrow.ChunkedArray)


def is_array(value: Any) -> bool:
    """Whether it is a tensor, or an array of NumPy or of a library like it, with at least one dimension."""
    has_dimensions = isinstance(value, torch.Tensor | np.ndarray) or hasattr(type(value), "__array_namespace__")
    return has_dimensions and value.ndim > 0


def is_table(value: Any) -> bool:
    return is_array(value) or _is_pandas(value) or _is_arrow(value)


def length(table: Any) -> int:
    return int(table.size(0)) if isinstance(table, torch.Tensor) else len(table)


def width(table: Any) -> tuple[Any, ...]:
    """The shape of one row, or the names of the columns. Only tables of one width can be joined."""
    if is_array(table):
        return () if getattr(table, "is_nested", False) else tuple(table.shape[1:])
    if not _has_columns(table):
        return ()
    return tuple(table.columns if _is_pandas(table) else table.column_names)


def _has_columns(table: Any) -> bool:
    return hasattr(type(table), "columns")


def take(table: Any, start: int, end: int) -> Any:
    return table.iloc[start:end] if hasattr(type(table), "iloc") else table[start:end]


def concatenate(tables: list[Any]) -> Any:
    """One table from several of one class and width."""
    first = tables[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(tables)
    if isinstance(first, np.ndarray):
        library: Any = np.ma if isinstance(first, np.ma.MaskedArray) else np
        return library.concatenate(tables)
    if is_array(first):
        return first.__array_namespace__().concat(tables)
    return _concatenate_pandas(tables) if _is_pandas(first) else _concatenate_arrow(tables)


def _concatenate_pandas(tables: list[Any]) -> Any:
    pandas = sys.modules["pandas"]
    if isinstance(tables[0], pandas.Index):
        return tables[0].append(tables[1:])
    # Pieces that each count their own rows from 0 stand for a whole that does.
    indexes = [table.index for table in tables]
    is_renumbered = all(isinstance(index, pandas.RangeIndex) and index[0] == 0 for index in indexes)
    return pandas.concat(tables, ignore_index=is_renumbered)


def _concatenate_arrow(tables: list[Any]) -> Any:
    """Arrow infers a type from each piece's values, so a piece of nothing but nulls has a type of its own."""
    arrow = sys.modules["pyarrow"]
    first = tables[0]
    if _has_columns(first):
        parts = [arrow.table(table) for table in tables]
    else:
        parts = [arrow.table({"values": array}) for array in tables]
    whole = arrow.concat_tables(parts, promote_options="permissive")
    if isinstance(first, arrow.RecordBatch):
        return arrow.record_batch([column.combine_chunks() for column in whole.columns], schema=whole.schema)
    if isinstance(first, arrow.Array):
        return whole.column(0).combine_chunks()
    return whole.column(0) if isinstance(first, arrow.ChunkedArray) else whole


def to_python(table: Any) -> Any:
    """The rows, as nested lists or dicts of Python's own values."""
    if _is_arrow(table):
        return table.to_pylist()
    return (table.to_numpy() if _is_pandas(table) else table).tolist()
