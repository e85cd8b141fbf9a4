"""Turning a payload back into a value, once its buffers are in this process.

The pickles that `pickler` makes call the functions `tensor`, `array` and `known_class` here.
"""

import contextvars
import ctypes
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from gpupool._internals import of_torch
from gpupool._protocol.payloads import PICKLE, PLAIN, TENSOR, InFile, InShared, Payload, Spec
from gpupool._serialize import class_tokens
from gpupool._serialize.layout import DTYPES, Array
from gpupool._shm.lending import Bytes, bytes_at

CPU = torch.device("cpu")
# `memmove` for a few bytes. It keeps the GIL, since getting that back would take longer than the copy.
fill = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)
# One buffer's bytes in this process: our own, on any device, or somebody's shared memory or file.
# Where they are all of one tensor, that may stand for them.
Memory = torch.UntypedStorage | torch.Tensor | Bytes


class LoadedTensors:
    """The tensors of one value, so that writes to them can be noticed. Those shared as writable are left out."""

    __slots__ = ("copies", "read_only")

    def __init__(self) -> None:
        self.copies: list[torch.Tensor] = []
        self.read_only: list[torch.Tensor] = []


class _Load(NamedTuple):
    """The arguments of the `load` that is unpickling."""

    payload: Payload
    memory: list[Memory]
    device: torch.device
    find_class: Callable[[str], type]
    loaded: LoadedTensors | None


_current: contextvars.ContextVar[_Load] = contextvars.ContextVar("gpupool load")


def load(
    payload: Payload,
    memory: list[Memory],
    device: torch.device = CPU,
    find_class: Callable[[str], type] = class_tokens.find,
    loaded: LoadedTensors | None = None,
) -> Any:
    """The payload's value.

    Args:
        memory: The bytes of each of its buffers, already on the CPU or the device as that buffer says.
        device: Where things go that are bound for the device and are no plain tensors.
        find_class: Gives the class for a token.
        loaded: Each tensor is added to it.
    """
    if payload.encoding == PLAIN:
        return payload.data
    if payload.encoding == PICKLE:
        before = _current.set(_Load(payload, memory, device, find_class, loaded))
        try:
            return pickle.loads(payload.data)
        finally:
            _current.reset(before)
    tensors = iter(
        [
            _tensor(spec, payload, memory, loaded)
            if spec.dtype in DTYPES
            else _array(spec, payload, memory, spec.dtype)
            for spec in payload.specs
        ]
    )
    if payload.data is TENSOR:
        return next(tensors)
    return tuple([next(tensors) if member is TENSOR else member for member in payload.data])


def own_memory(nbytes: int, device: torch.device = CPU) -> torch.UntypedStorage:
    return torch.UntypedStorage(nbytes, device=device)  # type: ignore[no-untyped-call]


def memory_for(payload: Payload, index: int, device: torch.device) -> torch.UntypedStorage | torch.Tensor:
    """New memory for one of its buffers. Making the tensor itself, where that is possible, takes half the time."""
    _, _, specs, buffers = payload
    nbytes = buffers[index].nbytes
    if nbytes and len(specs) == len(buffers):
        buffer, _, shape, strides, dtype, is_conj, is_neg = specs[index]
        if buffer == index and dtype in DTYPES and not (is_conj or is_neg):
            return torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=device)
    return own_memory(nbytes, device)


def copy_of_inline(payload: Payload, index: int, data: bytes) -> Memory:
    memory = memory_for(payload, index, CPU)
    fill(memory.data_ptr(), data, len(data))
    return memory


def own_copy(data: bytes) -> torch.UntypedStorage:
    storage = own_memory(len(data))
    fill(storage.data_ptr(), data, len(data))
    return storage


def target_device() -> torch.device:
    return _current.get().device


def known_class(token: str) -> type:
    return _current.get().find_class(token)


def tensor(index: int) -> torch.Tensor:
    current = _current.get()
    return _tensor(current.payload.specs[index], current.payload, current.memory, current.loaded)


def _tensor(spec: Spec, payload: Payload, memory: list[Memory], loaded: LoadedTensors | None) -> torch.Tensor:
    result = tensor_from(spec, memory)
    buffer = payload.buffers[spec.buffer]
    if type(buffer) is InShared:
        result = shared_tensor(result)
        if loaded is not None and not buffer.is_writable:
            loaded.read_only.append(result)
    elif loaded is not None:
        loaded.copies.append(result)
    return result


def array(index: int, dtype: np.dtype[Any], is_memmap: bool) -> Array:
    current = _current.get()
    spec = current.payload.specs[index]
    buffer = current.payload.buffers[spec.buffer]
    result = _array(spec, current.payload, current.memory, dtype)
    if is_memmap and type(buffer) is InFile:
        result = result.view(np.memmap)
        vars(result).update(filename=buffer.path, offset=buffer.offset + spec.offset, mode="c")
    return result


def _array(spec: Spec, payload: Payload, memory: list[Memory], dtype: np.dtype[Any] | str) -> Array:
    buffer = payload.buffers[spec.buffer]
    is_read_only = type(buffer) is InShared and not buffer.is_writable
    return array_from(spec, memory, np.dtype(dtype), writable=not is_read_only)


def shared_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The same tensor with its version at zero, where it stays until something writes to it."""
    return tensor.data


def tensor_from(spec: Spec, memory: list[Memory]) -> torch.Tensor:
    buffer, offset, shape, strides, dtype, is_conj, is_neg = spec
    storage = memory[buffer]
    if isinstance(storage, torch.Tensor):
        return storage
    if isinstance(storage, np.ndarray):
        storage = memory[buffer] = torch.from_numpy(storage).untyped_storage()
    result = torch.empty(0, dtype=DTYPES[dtype], device=storage.device)
    result.set_(storage, offset, shape, strides)
    if is_conj or is_neg:
        of_torch.set_lazy_flags(result, is_conj, is_neg)
    return result


def array_from(spec: Spec, memory: list[Memory], dtype: np.dtype[Any], writable: bool) -> Array:
    data = memory[spec.buffer]
    if 0 in spec.shape or not dtype.itemsize:
        return np.empty(spec.shape, dtype)
    assert not isinstance(data, torch.Tensor)
    if not isinstance(data, np.ndarray):
        data = memory[spec.buffer] = bytes_at(data.data_ptr(), data.nbytes(), data)
    if not writable:
        data.flags.writeable = False
    return np.ndarray(spec.shape, dtype, data, spec.offset, spec.strides)
