"""Requests and answers of `batched`: one row on the wire, and rows stacked into a batch and split again.

A row is a form and its leaves. Rows of one form can be stacked: the form holds the nesting, dtypes and shapes.
"""

import collections
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch

from gpupool._errors import WrongRows
from gpupool._protocol import payloads
from gpupool._protocol.payloads import PICKLE, Inline, Payload
from gpupool._serialize import by_value, class_tokens, decode, encode, torch_reducers
from gpupool._serialize.layout import DTYPE_NAMES, LARGE, Span, lay_out
from gpupool._serialize.pickler import PickledValue
from gpupool._shm.arena import Arena, Block
from gpupool._shm.lending import Borrower, bytes_at

Form = tuple[Any, ...]
# Takes bytes on the host, which nothing else uses, to the device.
Upload = Callable[[bytes | torch.UntypedStorage], torch.UntypedStorage]
TENSOR, ARRAY, NUMBER, OTHER, TUPLE, DICT = range(6)
_ARRAYS = (np.ndarray, torch.Tensor)
MOST_BYTES = 1 << 30
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class _PickledRow(PickledValue):
    """The other side may be any process, so a script's class goes by token, by name and by value at once."""

    def reduce_class(self, cls: type) -> Any:
        if (
            cls.__module__ not in ("__main__", "__mp_main__")
            and cls not in class_tokens.received
            and "<" not in cls.__qualname__
        ):
            return super().reduce_class(cls)
        return _find_class, (class_tokens.token_of(cls), cls.__qualname__, cloudpickle.dumps(cls))


def _find_class(token: str, qualname: str, definition: bytes) -> Any:
    found = class_tokens.lookup(token) or getattr(sys.modules["__main__"], qualname, None)
    return found if isinstance(found, type) else cloudpickle.loads(definition)


def dump(value: object, what: str) -> Payload:
    """Any value, with all its bytes inside."""
    if encode.is_plain(value):
        return payloads.plain(value)
    draft = _PickledRow(value, what)
    specs, spans = lay_out(draft.leaves, by_reference=None)
    _check_size(sum(span.nbytes for span in spans), what)
    return Payload(PICKLE, draft.data, specs, tuple(Inline(span.nbytes, False, span.read()) for span in spans))


def load(payload: Payload) -> Any:
    return decode.load(payload, [decode.own_copy(buffer.data) for buffer in payload.buffers if type(buffer) is Inline])


def _check_size(nbytes: int, what: str) -> None:
    if nbytes > MOST_BYTES:
        raise ValueError(
            f"{what} has {nbytes:,} bytes, and the most for one call of a batched function is "
            f"{MOST_BYTES:,} (1 GiB). Use submit for a value of this size."
        )


def _is_small_array(value: Any, limit: int) -> bool:
    """The commonest row, which needs none of torch."""
    return type(value) is np.ndarray and value.nbytes < limit and value.dtype.kind in "biufc"


def _dense(value: Any) -> tuple[Form, Callable[[], Span]] | None:
    """The form of a tensor or array, and how to get its bytes in order."""
    if isinstance(value, torch.Tensor) and torch_reducers.is_ordinary(value) and torch_reducers.is_strided(value):

        def of_tensor() -> Span:
            flat = value.resolve_conj().resolve_neg().contiguous()
            return Span(flat, flat.data_ptr(), flat.nbytes, False)

        return (TENSOR, DTYPE_NAMES[value.dtype], tuple(value.shape)), of_tensor
    if (type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and value.dtype.kind in "biufc":

        def of_array() -> Span:
            flat = np.asarray(value, order="C")
            return Span(flat, flat.__array_interface__["data"][0], flat.nbytes, False)

        return (ARRAY, value.dtype.str, value.shape), of_array
    return None


_TupleKind = tuple[str, str, tuple[str, ...]] | None


def _tuple_kind(value: tuple[Any, ...]) -> _TupleKind:
    """The same in every process, so that all their requests have one form."""
    kind = type(value)
    fields = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None)
    if not fields:
        return None
    class_tokens.token_of(kind)  # so that an answer can find it here
    return (kind.__module__.replace("__mp_main__", "__main__"), kind.__qualname__, tuple(fields))


@functools.cache
def _lookalike(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name.rpartition(".")[2], fields, rename=True)


def _make_tuple(kind: _TupleKind, items: list[Any]) -> Any:
    if kind is None:
        return tuple(items)
    module, name, fields = kind
    try:
        candidates = [by_value.by_name(module, name)]
    except (ImportError, AttributeError):
        candidates = [cls for cls in reversed(class_tokens.known()) if (cls.__module__, cls.__qualname__) == kind[:2]]
    fitting = (cls for cls in candidates if getattr(cls, "__match_args__", None) == fields)
    cls = next(fitting, None) or _lookalike(name, fields)
    return tuple.__new__(cls, items) if hasattr(cls, "_fields") else cls(items)


class Row:
    """One request or answer, taken apart. `blocks` must be kept until the other side has read them."""

    __slots__ = ("_arena", "_nbytes", "blocks", "leaves")

    def __init__(self, arena: Arena) -> None:
        self.leaves: list[Any] = []
        self.blocks: list[Block] = []
        self._arena, self._nbytes = arena, 0

    def add(self, value: Any) -> Form:
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return TUPLE, _tuple_kind(value), *map(self.add, value)
        if _is_small_array(value, LARGE):
            self._nbytes += value.nbytes
            self.leaves.append(value.tobytes())
            return ARRAY, value.dtype.str, value.shape
        if dense := _dense(value):
            self._count(value.nbytes)
            self.add_bytes(dense[1]())
            return dense[0]
        if type(value) in _NUMBER_DTYPES and not (type(value) is int and abs(value) >= 1 << 63):
            self.leaves.append(value)
            return NUMBER, type(value).__name__
        if isinstance(value, Mapping) and encode.is_plain(keys := tuple(value)):
            return DICT, keys, *map(self.add, value.values())
        self.leaves.append(payload := dump(value, "the request"))
        self._count(encode.pack_plain(payload.data).nbytes + sum(buffer.nbytes for buffer in payload.buffers))
        return (OTHER,)

    def add_bytes(self, span: Span) -> None:
        if span.nbytes < LARGE:
            self.leaves.append(span.read())
        else:
            self.blocks.append(block := self._arena.allocate(span.nbytes))
            span.write_to(block.address, block)
            self.leaves.append(block.id)

    def _count(self, nbytes: int) -> None:
        self._nbytes += nbytes
        _check_size(self._nbytes, "the request")


@functools.lru_cache(maxsize=1024)
def _layout(form: Form) -> tuple[Any, int]:
    """A dense form's dtype, and the bytes of one row."""
    dtype = getattr(torch, form[1]) if form[0] == TENSOR else np.dtype(form[1])
    return dtype, dtype.itemsize * math.prod(form[2])


def _gather(
    form: Form, pieces: Sequence[Any], sources: Sequence[Borrower], shape: tuple[int, ...], upload: Upload | None
) -> Any:
    dtype, size = _layout(form)
    if size < LARGE and form[0] == ARRAY:
        return np.frombuffer(bytearray().join(pieces), dtype).reshape(shape)
    if size < LARGE:
        data = b"".join(pieces)
        storage = decode.own_copy(data) if upload is None else upload(data)
    else:
        storage = decode.own_memory(size * len(pieces))
        for index, (place, source) in enumerate(zip(pieces, sources, strict=True)):
            source.copy_out(place, size, storage.data_ptr() + index * size, storage)
        if form[0] == ARRAY:
            return bytes_at(storage.data_ptr(), storage.nbytes(), storage).view(dtype).reshape(shape)
        storage = storage if upload is None else upload(storage)
    return _tensor_over(storage, dtype, shape)


def _tensor_over(storage: torch.UntypedStorage, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage).view(shape)


def _assemble(form: Form, leaf: Callable[[Form], Any]) -> Any:
    if form[0] == TUPLE:
        return _make_tuple(form[1], [_assemble(inner, leaf) for inner in form[2:]])
    if form[0] == DICT:
        return {key: _assemble(inner, leaf) for key, inner in zip(form[1], form[2:], strict=True)}
    return leaf(form)


def stack(form: Form, rows: Sequence[list[Any]], sources: Sequence[Borrower], upload: Upload | None) -> Any:
    columns = zip(*rows, strict=True)

    def leaf(form: Form) -> Any:
        column = next(columns)
        if form[0] == OTHER:
            return [load(payload) for payload in column]
        if form[0] == NUMBER:
            values = torch.tensor(column, dtype=_NUMBER_DTYPES[type(column[0])], device=decode.CPU)
            return values if upload is None else _tensor_over(upload(values.untyped_storage()), values.dtype, (-1,))
        return _gather(form, column, sources, (len(rows), *form[2]), upload)

    return _assemble(form, leaf)


def unpack(form: Form, leaves: list[Any], source: Borrower) -> Any:
    """One answer."""
    remaining = iter(leaves)

    def leaf(form: Form) -> Any:
        if form[0] == OTHER:
            return load(next(remaining))
        value = _gather(form, [next(remaining)], [source], form[2], None)
        return value[()] if form[0] == ARRAY and not form[2] else value

    return _assemble(form, leaf)


def _deal(data: bytes, rows: Sequence[Row]) -> None:
    size = len(data) // len(rows)
    for index, row in enumerate(rows):
        row.leaves.append(data[index * size : (index + 1) * size])


def split(value: Any, rows: Sequence[Row], read: Callable[[Span], bytes], name: str) -> Form:
    """Deal a batch's output into `rows`. Returns the form that they share."""
    if isinstance(value, tuple):
        return TUPLE, _tuple_kind(value), *(split(inner, rows, read, name) for inner in value)
    if not isinstance(value, _ARRAYS) and isinstance(value, Mapping) and encode.is_plain(keys := tuple(value)):
        return DICT, keys, *(split(inner, rows, read, name) for inner in value.values())
    is_sequence = isinstance(value, list) or (isinstance(value, _ARRAYS) and value.ndim > 0)
    if not is_sequence or len(value) != len(rows):
        got = f"{len(value)} rows" if is_sequence else f"a {type(value).__name__}, which has no rows,"
        raise WrongRows(
            f"{name} returned {got} for a batch of {len(rows)}. A batched function returns a tensor, array or "
            "list with one row for each request, or a tuple or dict of those."
        )
    if _is_small_array(value, LARGE * len(rows)):
        _deal(value.tobytes(), rows)
        return ARRAY, value.dtype.str, value.shape[1:]
    if (dense := _dense(value)) is None:
        for row, item in zip(rows, value, strict=True):
            row.leaves.append(dump(item, "the answer"))
        return (OTHER,)
    (kind, dtype, shape), whole = dense[0], dense[1]()
    size = whole.nbytes // len(rows)
    if size < LARGE:
        _deal(read(whole), rows)
    else:
        for index, row in enumerate(rows):
            row.add_bytes(Span(whole.owner, whole.address + index * size, size, False))
    return kind, dtype, shape[1:]
