"""Stacking rows into a batch, and splitting a batch's output into rows. Nothing here is about how they travel.

    row --take_apart--> form, leaves        the rows' first leaves, second leaves, ... are columns
    column --stack_column--> one leaf of the batch        form, leaves --assemble--> batch
    output --split--> the form of each row, columns       form, leaves --assemble--> row

A form is a row's nesting, dtypes and shapes. Rows can be stacked if their forms are equal, in whichever process each
was made. It is plain tuples, which are quick to hash and to pickle:

    (TENSOR, dtype's name, shape)       (NUMBER, type's name, ())       (TUPLE, its class's name, members' forms)
    (ARRAY, dtype's code, shape)        (OTHER, None, ())               (DICT, keys, values' forms)
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpupool._errors import WrongRows
from gpupool._serialize import by_value, class_tokens, encode, nested
from gpupool._serialize.decode import CPU
from gpupool._serialize.layout import DTYPE_NAMES, DTYPES, LARGE, Span
from gpupool._serialize.reducers import torch_reducers
from gpupool._shm.lending import Bytes

# Gives that many bytes.
Allocate = Callable[[int], Bytes]
# The kinds of form. An OTHER is any value that is not stacked but listed, such as a string or a list.
TENSOR, ARRAY, NUMBER, OTHER, TUPLE, DICT = range(6)
Form = tuple[int, Any, tuple[Any, ...]]
OTHER_FORM: Form = OTHER, None, ()

_WALKER = nested.Walker(sequences=(tuple,), mappings=Mapping, opens_dataclasses=False)
_ARRAYS = (np.ndarray, torch.Tensor)
_NUMBER_DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float64, "complex": torch.complex128}
_NUMBER_FORMS: dict[type, Form] = {kind: (NUMBER, kind.__name__, ()) for kind in (bool, int, float, complex)}


def leaf_form(value: Any) -> Form | None:
    """For a value that is stacked."""
    return _dense_form(value) or _number_form(value)


def take_apart(
    row: Any, add_leaf: Callable[[Form, Any], None], form_of: Callable[[Any], Form | None] = leaf_form
) -> Form:
    """The row's form. `add_leaf` is called with each leaf's form and value, in order."""
    if type(row) is tuple:  # first, since every call's arguments are one
        return TUPLE, None, tuple([take_apart(member, add_leaf, form_of) for member in row])
    form = form_of(row)
    if form is None:
        # Any other kind of tuple, such as a `torch.Size`, is one value.
        if nested.is_named_tuple(row) or not isinstance(row, tuple):
            form = _container_form(row, lambda _, member: take_apart(member, add_leaf, form_of))
        if form is not None:
            return form
        form = OTHER_FORM
    add_leaf(form, row)
    return form


def split(
    output: Any, count: int, name: str, add_column: Callable[[Form, Any], None], path: tuple[Any, ...] = ()
) -> Form:
    """The form of each of the `count` rows of what the function `name` returned. Raises `WrongRows`.

    `add_column` is called for each tensor, array or list in `output`, with the form of one row of it, in order.
    `path` has the keys and indices that lead from the whole to `output`.
    """
    is_array = isinstance(output, _ARRAYS)
    if not is_array:
        form = _container_form(output, lambda key, member: split(member, count, name, add_column, (*path, key)))
        if form is not None:
            return form
    has_rows = output.ndim > 0 if is_array else isinstance(output, list)
    if not has_rows or len(output) != count:
        got = f"{len(output)} rows" if has_rows else f"a {type(output).__name__}, which has no rows,"
        where = ", in its result" + "".join(f"[{key!r}]" for key in path) if path else ""
        raise WrongRows(
            f"{name} returned {got} for a batch of {count}{where}. It must return a tensor, array or list with "
            "one row for each row of the batch, or a tuple or dict of those."
        )
    form = OTHER_FORM
    if whole := _dense_form(output):
        kind, dtype, shape = whole
        form = kind, dtype, shape[1:]
    add_column(form, output)
    return form


def assemble(form: Form, next_leaf: Callable[[Form], Any]) -> Any:
    """A value nested as `form` says. `next_leaf` is called with each leaf's form, in order, and gives that leaf."""
    kind, label, inner_forms = form
    if kind == TUPLE:
        members = [assemble(inner, next_leaf) for inner in inner_forms]
        return tuple(members) if label is None else nested.restore_tuple(_tuple_class(*label), members)
    if kind == DICT:
        return {key: assemble(inner, next_leaf) for key, inner in zip(label, inner_forms, strict=True)}
    return next_leaf(form)


def stack_column(form: Form, leaves: Sequence[Any], allocate: Allocate | None = None) -> Any:
    """One leaf of a batch, on the CPU, from that leaf of each row. All have this form."""
    kind, dtype, shape = form
    if kind == OTHER:
        return list(leaves)
    if kind == NUMBER:
        return torch.tensor(leaves, dtype=_NUMBER_DTYPES[dtype], device=CPU)
    # By bytes, since `torch.stack` is subject to autocast, and `np.stack` changes the byte order.
    batch = empty(kind, dtype, (len(leaves), *shape), allocate)
    start = span_of(batch).address
    nbytes = row_bytes(form)
    for index, leaf in enumerate(leaves):
        row = span_of(in_order(leaf))
        if row.nbytes != nbytes:
            raise ValueError("a row is not of the size that its form says")
        if nbytes:
            row.write_to(start + index * nbytes, batch)
    return batch


def empty(kind: int, dtype: str, shape: tuple[int, ...], allocate: Allocate | None) -> Any:
    """A TENSOR or ARRAY. `allocate` is asked for a large one's memory."""
    nbytes = row_bytes((kind, dtype, shape))
    if allocate is None or nbytes < LARGE:
        return np.empty(shape, dtype) if kind == ARRAY else torch.empty(shape, dtype=DTYPES[dtype], device=CPU)
    memory = allocate(nbytes)
    return (
        np.ndarray(shape, dtype, memory) if kind == ARRAY else torch.from_numpy(memory).view(DTYPES[dtype]).view(shape)
    )


@functools.lru_cache(maxsize=1024)
def row_bytes(form: Form) -> int:
    """The size of a TENSOR or ARRAY."""
    kind, dtype, shape = form
    itemsize: int = np.dtype(dtype).itemsize if kind == ARRAY else DTYPES[dtype].itemsize
    return itemsize * math.prod(shape)


def in_order(leaf: Any) -> Any:
    """A TENSOR or ARRAY whose bytes are its values in C order. It is copied only if it has to be."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return np.asarray(leaf, order="C")
    return leaf.resolve_conj().resolve_neg().contiguous()


def span_of(leaf: Any) -> Span:
    """The bytes of what `in_order` gave."""
    address = leaf.ctypes.data if type(leaf) is np.ndarray else leaf.data_ptr()
    return Span(leaf, address, leaf.nbytes, False)


def _dense_form(value: Any) -> Form | None:
    """For a tensor or an array of numbers, whose bytes are all there is to stack."""
    if type(value) is np.ndarray or type(value) is np.memmap or isinstance(value, np.generic):
        dtype = value.dtype
        return (ARRAY, dtype.str, value.shape) if dtype.kind in "biufc" else None
    if isinstance(value, torch.Tensor) and torch_reducers.is_ordinary(value) and torch_reducers.is_strided(value):
        return TENSOR, DTYPE_NAMES[value.dtype], tuple(value.shape)
    return None


def _number_form(value: Any) -> Form | None:
    if type(value) is int and abs(value) >= 1 << 63:  # no tensor can hold it
        return None
    return _NUMBER_FORMS.get(type(value))


def _container_form(value: Any, form_of: Callable[[Any, Any], Form]) -> Form | None:
    """For a tuple, or a mapping whose keys are plain. `form_of` is given each index or key, and its member."""
    members = _WALKER.members(value)
    if members is None:
        return None
    if isinstance(value, tuple):
        return TUPLE, _tuple_class_name(type(value)), tuple(map(form_of, range(len(value)), members))
    keys = tuple(value)
    return (DICT, keys, tuple(map(form_of, keys, members))) if encode.is_plain(keys) else None


# The class of a named tuple, or of one of torch's return types, stands in a form by its name.


def _tuple_class_name(cls: type) -> tuple[str, str, tuple[str, ...]] | None:
    """Its module, name and fields, which are the same in every process. None for a tuple without fields."""
    fields = getattr(cls, "_fields", None) or getattr(cls, "__match_args__", None)
    if not fields:
        return None
    class_tokens.token_of(cls)  # so that `_tuple_class` finds it in this process, even if it cannot be imported
    return cls.__module__.replace("__mp_main__", "__main__"), cls.__qualname__, tuple(fields)


def _tuple_class(module: str, qualname: str, fields: tuple[str, ...]) -> Any:
    """This process's class of that name, or else a named tuple with the same fields."""
    try:
        candidates = [by_value.by_name(module, qualname)]
    except (ImportError, AttributeError):
        newest_first = reversed(class_tokens.known())
        candidates = [cls for cls in newest_first if cls.__module__ == module and cls.__qualname__ == qualname]
    for cls in candidates:
        if getattr(cls, "__match_args__", None) == fields:
            return cls
    return _substitute_class(qualname, fields)


@functools.cache
def _substitute_class(qualname: str, fields: tuple[str, ...]) -> Any:
    _, _, name = qualname.rpartition(".")
    return collections.namedtuple(name, fields, rename=True)
