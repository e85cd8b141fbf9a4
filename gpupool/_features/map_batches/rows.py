"""Sorting rows into batches, and stacking or padding each. `_serialize/collate.py` has the rules for stacking."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpupool._features.map_batches.items import own_copy
from gpupool._features.map_batches.stages import CPUStages
from gpupool._serialize import collate
from gpupool._serialize.collate import ARRAY, DICT, OTHER, TENSOR, TUPLE, Allocate, Form

# Two more kinds of leaf, which are padded: a list of numbers, and a dense leaf with any first dimension.
#     (NUMBERS, the type of the first, ())      (RAGGED, its kind and dtype, the rest of its shape)
NUMBERS, RAGGED = -1, -2
_NUMBER_TYPES = (int, float, np.number, np.bool_)


class Row(NamedTuple):
    """Rows with equal forms can be in one batch. With `collate_fn`, all have none, and each is its one leaf."""

    position: int
    form: Form | None
    leaves: list[Any]
    sort_key: Any
    nbytes: int


def _padded_form(leaf: Any) -> Form | None:
    if type(leaf) is list:
        first: Any = leaf[0] if leaf else 0
        while type(first) in (list, tuple) and first:
            first = first[0]
        return (NUMBERS, type(first), ()) if isinstance(first, _NUMBER_TYPES) else None
    form = collate.leaf_form(leaf)
    if form is not None:
        kind, dtype, shape = form
        if shape:
            return RAGGED, (kind, dtype), shape[1:]
    return form


def take_apart(position: int, row: Any, stages: CPUStages) -> Row:
    leaves: list[Any] = []
    length = 0
    nbytes = 0

    def add(form: Form, leaf: Any) -> None:
        nonlocal length, nbytes
        leaves.append(leaf)
        kind = form[0]
        if kind in (NUMBERS, RAGGED):
            length += len(leaf)
        if kind in (TENSOR, ARRAY, RAGGED):
            nbytes += leaf.nbytes

    form = collate.take_apart(row, add, collate.leaf_form if stages.pad is None else _padded_form)
    key = length if stages.sort_by is None else _checked_key(stages.sort_by(row))
    if stages.collate_fn is not None:
        leaves = [row]
    if stages.preprocess is not None or stages.dataset is not None:  # either may refill them for the next item
        leaves = list(map(own_copy, leaves))
    return Row(position, form if stages.collate_fn is None else None, leaves, key, nbytes)


def _checked_key(key: Any) -> Any:
    """Otherwise the sort would fail, for no item in particular."""
    try:
        bool(key < key)
    except Exception:
        raise TypeError(f"sort_by returned a {type(key).__name__}, which cannot be sorted. Return a number") from None
    return key


def group(rows: list[Row], batch_size: int, sorts: bool) -> Iterator[list[Row]]:
    """The rows of each batch."""
    by_form: dict[Form | None, list[Row]] = {}
    for row in rows:
        by_form.setdefault(row.form, []).append(row)
    for alike in by_form.values():
        if sorts:
            alike.sort(key=operator.attrgetter("sort_key"))
        for start in range(0, len(alike), batch_size):
            yield alike[start : start + batch_size]


def stack(rows: list[Row], stages: CPUStages, allocate: Allocate | None) -> Any:
    """The batch, on the CPU."""
    form = rows[0].form
    columns = zip(*[row.leaves for row in rows], strict=True)
    if form is None:
        assert stages.collate_fn is not None
        return stages.collate_fn(list(next(columns)))
    if isinstance(stages.pad, Mapping):
        _check_fields(form, stages.pad)
    fills = _fills(form, stages.pad, 0 if isinstance(stages.pad, Mapping) else stages.pad)
    return collate.assemble(form, lambda leaf: _stack_column(leaf, next(columns), next(fills), allocate))


def _fields(form: Form) -> Sequence[Any]:
    """What `pad` calls each member of a dict or a tuple."""
    kind, label, inner_forms = form
    fields: Sequence[Any] = label if kind == DICT else label[2] if label else range(len(inner_forms))
    return fields


def _parts(form: Form) -> Iterator[Form]:
    """The form, and all those in it."""
    yield form
    kind, _, inner_forms = form
    if kind in (TUPLE, DICT):
        for inner in inner_forms:
            yield from _parts(inner)


def _check_fields(form: Form, pad: Mapping[Any, Any]) -> None:
    """A misspelt field would be padded with 0 in silence."""
    parts = list(_parts(form))
    fields = [field for part in parts if part[0] in (TUPLE, DICT) for field in _fields(part)]
    is_padded = any(kind in (NUMBERS, RAGGED) for kind, _, _ in parts)
    if pad and is_padded and pad.keys().isdisjoint(fields):
        raise ValueError(f"pad has values for {list(pad)}, but the row's fields are {fields}")


def _fills(form: Form, pad: Any, inherited: Any) -> Iterator[Any]:
    """For each leaf in order, the value to pad it with."""
    kind, _, inner_forms = form
    if kind not in (TUPLE, DICT):
        yield inherited
        return
    for field, inner in zip(_fields(form), inner_forms, strict=True):
        yield from _fills(inner, pad, pad.get(field, inherited) if isinstance(pad, Mapping) else inherited)


def _stack_column(form: Form, leaves: Sequence[Any], fill: Any, allocate: Allocate | None) -> Any:
    kind = form[0]
    if kind == NUMBERS:
        column = _pad_lists(leaves, fill)
    elif kind == RAGGED:
        column = _pad_dense(form, leaves, fill, allocate)
    else:
        column = collate.stack_column(form, leaves, allocate)
    if kind != OTHER and isinstance(column, np.ndarray):
        return torch.from_numpy(column.astype(column.dtype.newbyteorder("="), copy=False))
    return column


def _pad_lists(lists: Sequence[list[Any]], fill: Any) -> Any:
    flat = np.array(list(itertools.chain.from_iterable(lists)) or np.empty(0, np.int64))
    if flat.dtype.kind not in "biufc":
        raise TypeError("a list that is to be padded must hold only numbers")
    if flat.dtype.kind == "i":  # on Windows, an older NumPy chooses 32 bits
        flat = flat.astype(np.int64, copy=False)
    lengths = np.array([len(one) for one in lists])
    column = np.empty((len(lists), lengths.max(), *flat.shape[1:]), flat.dtype)
    _fill(column, fill)
    column[np.arange(lengths.max()) < lengths[:, None]] = flat
    return column


def _pad_dense(form: Form, leaves: Sequence[Any], fill: Any, allocate: Allocate | None) -> Any:
    _, (kind, dtype), rest = form
    column = collate.empty(kind, dtype, (len(leaves), max(map(len, leaves)), *rest), allocate)
    _fill(column, fill)
    for index, leaf in enumerate(leaves):
        column[index, : len(leaf)] = leaf.detach() if kind == TENSOR else leaf
    return column


def _fill(column: Any, value: Any) -> None:
    """An integer type would take 0.5 for 0, or -1 for 255, in silence."""
    is_tensor = isinstance(column, torch.Tensor)
    is_exact = not (column.is_floating_point() or column.is_complex()) if is_tensor else column.dtype.kind in "biu"
    if is_exact:
        with np.errstate(invalid="ignore"):
            converted = torch.tensor(value).to(column.dtype) if is_tensor else np.array(value).astype(column.dtype)
        if converted.item() != value:
            raise ValueError(f"cannot pad {column.dtype} with {value}. Give pad a dict, with a value for each field")
    column[...] = value
