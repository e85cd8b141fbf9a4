"""What `fn` returns, on its way to one row for each item. It travels whole, as a form and columns."""

from typing import Any

import numpy as np
import torch

from gpupool._serialize import collate
from gpupool._serialize.collate import DICT, OTHER, TUPLE, Form
from gpupool._serialize.encode import ATOMS
from gpupool._serialize.layout import LARGE
from gpupool._serialize.sealed import Sealed, seal
from gpupool._shm.lending import bytes_at

# The form of one row, and a tensor, an array or a sealed list for each of its leaves.
Output = tuple[Form, list[Any]]
_unbind_copy: Any = torch.unbind_copy  # its stub says that it returns nothing
_MOST_QUICK_LEAVES = 512


def take_apart(output: object, count: int, name: str) -> Output:
    """Raises `WrongRows` unless what the function `name` returned has `count` rows."""
    columns = []

    def add(form: Form, column: Any) -> None:
        kind, _, _ = form
        if kind == OTHER:
            columns.append(seal(list(column), f"what {name} returned"))
        else:
            columns.append(
                collate.in_order(column.detach().as_subclass(torch.Tensor) if torch.is_tensor(column) else column)
            )

    return collate.split(output, count, name, add), columns


def classes_in(output: Output) -> frozenset[str]:
    _, columns = output
    return frozenset[str]().union(*[column.classes for column in columns if type(column) is Sealed])


def nbytes_of(output: Output) -> int:
    _, columns = output
    return sum(column.nbytes for column in columns)


def is_quick_to_split(output: Output) -> bool:
    """Whether `rows_of` takes less time than a hand-off between threads, and runs none of the user's code."""
    form, columns = output
    is_small = nbytes_of(output) < LARGE and len(columns) * len(columns[0] if columns else ()) <= _MOST_QUICK_LEAVES
    return is_small and Sealed not in map(type, columns) and _has_plain_labels(form)


def _has_plain_labels(form: Form) -> bool:
    kind, label, inner_forms = form
    if kind not in (TUPLE, DICT):
        return True
    is_plain = label is None if kind == TUPLE else ATOMS.issuperset(map(type, label))
    return is_plain and all(map(_has_plain_labels, inner_forms))


def rows_of(output: Output, count: int) -> list[Any]:
    """Once the columns are on the CPU."""
    form, columns = output
    split = [_split(column) for column in columns]
    kind, _, _ = form
    if kind not in (TUPLE, DICT):
        return split[0]
    next_leaf = iter([leaf for leaves in zip(*split, strict=True) for leaf in leaves]).__next__
    return [collate.assemble(form, lambda _: next_leaf()) for _ in range(count)]


def _split(column: Any) -> list[Any]:
    """Each row has a storage of its own, so that saving one saves no other. Only small ones are copied for that."""
    if type(column) is Sealed:
        rows: list[Any] = column.open()
        return rows
    row_bytes = column.nbytes // len(column)
    if isinstance(column, np.ndarray):
        return list(column) if row_bytes >= LARGE else [row.copy() for row in column]
    if row_bytes < LARGE:
        return list(_unbind_copy(column))
    memory = bytes_at(column.data_ptr(), column.nbytes, column).reshape(len(column), row_bytes)
    return [torch.from_numpy(row).view(column.dtype).view(column.shape[1:]) for row in memory]
