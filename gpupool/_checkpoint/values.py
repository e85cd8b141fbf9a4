"""Results to bytes and back. It is a stored format, and so is the name of each function that its pickles call.

The first byte says which encoding a result has:

    T, A, S    a tensor, an array or a NumPy scalar: a line with its dtype and shape, then its elements
    0x80       a pickle, in which each of those is a persistent id
    P          what `torch.save` writes: for modules, gradients, overlapping views and the like, and all of format 1
"""

import copyreg
import ctypes
import functools
import io
import itertools
import pickle
import types
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from gpupool._checkpoint.digest.arrays import hook_tables, is_strided, raw_bytes
from gpupool._code.introspect import by_its_name

_PROTOCOL = 4
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
# Of arrays whose dtype's `str` says everything about them.
_SIMPLE_KINDS = "biufcmMSU"
_MOST_FOR_CTYPES = 1 << 30


@functools.lru_cache(maxsize=1024)
def _header(tag: str, dtype: Any, shape: tuple[int, ...], order: tuple[int, ...] = ()) -> bytes:
    """`order` lists the dimensions from the outermost in memory, unless that is the usual order."""
    name = str(dtype).removeprefix("torch.") if tag == "T" else dtype.str
    return f"{tag}{name} {','.join(map(str, shape))} {','.join(map(str, order))}\n".encode()


@functools.lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
    """The dtype, the shape, and the strides in elements."""
    name, *lists = header[1:].decode().split(" ")
    shape, order = [tuple(map(int, text.split(","))) if text else () for text in lists]
    strides = [0] * len(shape)
    stride = 1
    for dimension in reversed(order or range(len(shape))):
        strides[dimension] = stride
        stride *= max(shape[dimension], 1)
    return getattr(torch, name) if header[:1] == b"T" else np.dtype(name), shape, tuple(strides)


def _is_simple_tensor(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and is_strided(value)
        and not (value.requires_grad or value.__dict__ or value.is_conj() or value.is_neg())
        and value.grad is None
    )


def _is_simple_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in _SIMPLE_KINDS and not value.dtype.metadata


def _encode_elements(value: Any) -> bytes | None:
    """None unless it is a tensor, an array or a scalar that is no more than its elements."""
    if _is_simple_tensor(value):
        if value.is_contiguous() and value.nbytes < _MOST_FOR_CTYPES:
            return _header("T", value.dtype, value.shape) + ctypes.string_at(value.data_ptr(), value.nbytes)
        if 0 in value.stride():  # expanded, so its elements may be far more than its memory
            return None
        order = tuple(sorted(range(value.ndim), key=value.stride, reverse=True))
        return b"".join([_header("T", value.dtype, value.shape, order), raw_bytes(value.permute(order))])
    if _is_simple_array(value):
        if value.flags.fnc:
            return _header("A", value.dtype, value.shape, tuple(range(value.ndim))[::-1]) + bytes(value.tobytes("F"))
        return _header("A", value.dtype, value.shape) + bytes(value.tobytes())
    if isinstance(value, np.number | np.bool_) and type(value) is value.dtype.type:
        return _header("S", value.dtype, ()) + value.tobytes()
    return None


def _decode_elements(data: bytes) -> Any:
    start = data.index(b"\n") + 1
    dtype, shape, strides = _parse_header(data[: start - 1])
    if data[:1] == b"T":
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        if tensor.nbytes != len(data) - start:
            raise ValueError("a tensor's bytes do not match its shape")
        ctypes.memmove(tensor.data_ptr(), data[start:], len(data) - start)
        return tensor
    array = np.ndarray(shape, dtype, data, start, [stride * dtype.itemsize for stride in strides])
    return array[()] if data[:1] == b"S" else array.copy("K")


class _NeedsTorchSave(Exception):
    pass


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Format 1's pickler."""

    def reducer_override(self, obj: Any) -> Any:
        """A script's own classes go by name, so that the next run gets instances of its own."""
        if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__" and by_its_name(obj) is obj:
            return NotImplemented
        return super().reducer_override(obj)


class _WholePickler(_Pickler):
    """Also keeps what the usual pickles of exceptions, optimizers and tensors lose."""

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in (torch.Tensor, torch.nn.Parameter) and obj.is_leaf and (obj.grad is not None or obj._backward_hooks):
            state = obj.grad, [*(obj._backward_hooks or {}).values()], vars(obj)
            return _leaf, (obj.detach(), kind is torch.nn.Parameter, obj.requires_grad), state, None, None, _fill_leaf
        if issubclass(kind, torch.optim.Optimizer) and kind.__getstate__ is torch.optim.Optimizer.__getstate__:
            attributes = {name: value for name, value in vars(obj).items() if name != "step"}  # a scheduler's wrapper
            return _blank, (kind,), attributes, None, None, _fill_with_hooks
        if issubclass(kind, torch.nn.Module) and hook_tables(vars(obj)):
            reduced = obj.__reduce_ex__(_PROTOCOL)
            return (*reduced[:3], None, None, _fill_with_hooks) if reduced[2:] and not any(reduced[3:]) else reduced
        if issubclass(kind, BaseException) and _would_call_own_init(kind):
            _, arguments, *_ = obj.__reduce__()
            return _exception, (kind, arguments), vars(obj), None, None, _fill
        return super().reducer_override(obj)


def _would_call_own_init(kind: Any) -> bool:
    """Whether an exception's pickle would give its `args` to an `__init__` that may take anything else."""
    has_own_pickle = any(isinstance(method, types.FunctionType) for method in (kind.__reduce__, kind.__reduce_ex__))
    return isinstance(kind.__init__, types.FunctionType) and not (has_own_pickle or kind in copyreg.dispatch_table)


def _leaf(data: torch.Tensor, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    return torch.nn.Parameter(data, requires_grad) if is_parameter else data.requires_grad_(requires_grad)


def _fill_leaf(tensor: Any, state: tuple[torch.Tensor | None, list[Any], dict[str, Any]]) -> None:
    tensor.grad, hooks, attributes = state
    for hook in hooks:
        tensor.register_hook(hook)
    _fill(tensor, attributes)


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _fill(obj: object, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)


def _fill_with_hooks(obj: Any, state: Any) -> None:
    """A hook that is added later must not take the number, and so the place, of a stored one."""
    obj.__setstate__(state)
    numbers = [number + 1 for table in hook_tables(vars(obj)).values() for number in table]
    RemovableHandle.next_id = max([RemovableHandle.next_id, *numbers])


def _exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    base: Any = next(base for base in kind.__mro__ if not isinstance(base.__init__, types.FunctionType))  # type: ignore[misc]
    error: BaseException = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


class _CompactPickler(_WholePickler):
    """Gives each tensor and array only its own bytes. One that stands twice is the second time its number."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        # By `id`: its number, and itself, so that the `id` is not reused.
        self._seen: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, obj: Any) -> bytes | int | None:
        if type(obj) in _PLAIN:
            return None
        if id(obj) in self._seen:
            return self._seen[id(obj)][0]
        data = _encode_elements(obj)
        if data is not None:
            self._seen[id(obj)] = len(self._seen), obj
        elif isinstance(obj, torch.Tensor | torch.UntypedStorage | torch.TypedStorage):
            raise _NeedsTorchSave
        return data

    def has_overlapping_tensors(self) -> bool:
        tensors = [value for _, value in self._seen.values() if type(value) is torch.Tensor and value.nbytes]
        if len(tensors) < 2:
            return False
        extents = sorted(map(_extent, tensors))
        return any(end > start for (_, end), (start, _) in itertools.pairwise(extents))


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class _CompactUnpickler(pickle.Unpickler):
    """Reads what `_CompactPickler` writes."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._seen: list[Any] = []

    def persistent_load(self, pid: bytes | int) -> Any:
        if isinstance(pid, int):
            return self._seen[pid]
        self._seen.append(_decode_elements(pid))
        return self._seen[-1]


def _torch_save(value: object, pickler: type[_Pickler]) -> bytes:
    file = io.BytesIO()
    pickle_module = types.SimpleNamespace(__name__="pickle", Pickler=pickler)
    torch.save(value, file, pickle_module=pickle_module, pickle_protocol=_PROTOCOL)
    return file.getvalue()


def encode_format1(value: object) -> bytes:
    return _torch_save(value, _Pickler)


def encode(value: object) -> bytes:
    if type(value) in _PLAIN:
        return pickle.dumps(value, _PROTOCOL)
    if data := _encode_elements(value):
        return data
    file = io.BytesIO()
    pickler = _CompactPickler(file)
    try:
        pickler.dump(value)
        if not pickler.has_overlapping_tensors():
            return file.getvalue()
    except _NeedsTorchSave:
        pass
    return _torch_save(value, _WholePickler)


def encode_rows(batch: Any) -> list[bytes] | None:
    """What `encode` gives for each row of a tensor or an array, at a small part of the cost. None for anything else."""
    if _is_simple_tensor(batch) and batch.is_contiguous():
        tag = "T"
    elif _is_simple_array(batch) and batch.ndim > 1:
        tag = "A"
    else:
        return None
    if not batch.nbytes:
        return None
    header = _header(tag, batch.dtype, batch.shape[1:])
    elements = memoryview(raw_bytes(batch))
    size = len(elements) // len(batch)
    return [header + elements[start : start + size] for start in range(0, len(elements), size)]


def decode(data: bytes) -> Any:
    """A result of either format."""
    if data[0] == pickle.PROTO[0]:
        return _CompactUnpickler(data).load()
    if data[:1] == b"P":
        return torch.load(io.BytesIO(data), "cpu", pickle, weights_only=False)
    return _decode_elements(data)
