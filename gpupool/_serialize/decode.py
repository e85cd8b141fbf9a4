"""Turning a payload back into a value. The codec's pickles name the functions in this module."""

import contextvars
import ctypes
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpupool._protocol.messages import FILE, READ_ONLY, WHOLE, WRITABLE, Buffer, Payload, Spec, is_handle
from gpupool._serialize import class_tokens
from gpupool._serialize.layout import Array
from gpupool._shm.lending import Bytes, bytes_at

CPU = torch.device("cpu")
# Stands where a payload has its pickle, if the value is its one tensor. As a map's item, that is the one argument.
BARE = False
# One buffer's bytes in this process: our own, on any device, or a borrowed block.
Memory = torch.UntypedStorage | Bytes


class Built:
    """The tensors of one load, so that writes to them can be noticed. Live ones are there to be written to."""

    __slots__ = ("copies", "snapshots")

    def __init__(self) -> None:
        self.copies: list[torch.Tensor] = []
        self.snapshots: list[torch.Tensor] = []


class _Load(NamedTuple):
    specs: Sequence[Spec]
    buffers: Sequence[Buffer]
    memory: list[Memory]
    device: torch.device
    find_class: Callable[[str], type]
    built: Built | None


_current: contextvars.ContextVar[_Load] = contextvars.ContextVar("gpupool load")


def load(
    payload: Payload,
    memory: list[Memory],
    device: torch.device = CPU,
    find_class: Callable[[str], type] = class_tokens.find,
    built: Built | None = None,
) -> Any:
    """`memory` has one entry for each of the payload's buffers, already where it belongs.

    Each tensor is added to `built`.
    """
    data, specs, buffers = payload
    if specs is None:
        return data
    if data is BARE:
        return _tensor(specs[0], buffers, memory, built)
    before = _current.set(_Load(specs, buffers, memory, device, find_class, built))
    try:
        return pickle.loads(data)
    finally:
        _current.reset(before)


def own_memory(nbytes: int, device: torch.device = CPU) -> torch.UntypedStorage:
    return torch.UntypedStorage(nbytes, device=device)  # type: ignore[no-untyped-call]


def own_copy(data: bytes) -> torch.UntypedStorage:
    storage = own_memory(len(data))
    ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage


def target_device() -> torch.device:
    return _current.get().device


def known_class(token: str) -> type:
    return _current.get().find_class(token)


def _handle_kind(buffers: Sequence[Buffer], spec: Spec) -> str | None:
    place = buffers[spec[0]][0]
    return place[0] if is_handle(place) else None


def tensor(index: int) -> torch.Tensor:
    current = _current.get()
    return _tensor(current.specs[index], current.buffers, current.memory, current.built)


def _tensor(spec: Spec, buffers: Sequence[Buffer], memory: list[Memory], built: Built | None) -> torch.Tensor:
    result = tensor_from(spec, memory)
    if kind := _handle_kind(buffers, spec):
        result = shared_tensor(result)
    if built is not None and kind != WRITABLE:
        (built.snapshots if kind else built.copies).append(result)
    return result


def array(index: int, dtype: np.dtype[Any], is_memmap: bool) -> Array:
    current = _current.get()
    kind = _handle_kind(current.buffers, spec := current.specs[index])
    result = array_from(spec, current.memory, dtype, writable=kind not in (READ_ONLY, WHOLE))
    if is_memmap and kind == FILE:
        handle: Any = current.buffers[spec[0]][0]
        result = result.view(np.memmap)
        vars(result).update(filename=handle[1][0], offset=handle[2] + spec[1], mode="c")
    return result


def shared_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The same tensor with its version at zero, where it stays until something writes to it."""
    return tensor.data


def tensor_from(spec: Spec, memory: list[Memory]) -> torch.Tensor:
    buffer, offset, shape, strides, dtype, conj, neg = spec
    storage = memory[buffer]
    if isinstance(storage, np.ndarray):
        storage = memory[buffer] = torch.from_numpy(storage).untyped_storage()
    result = torch.empty(0, dtype=getattr(torch, dtype), device=storage.device)
    result.set_(storage, offset, shape, strides)
    if conj or neg:
        torch._C._set_conj(result, conj)
        torch._C._set_neg(result, neg)
    return result


def array_from(spec: Spec, memory: list[Memory], dtype: np.dtype[Any], writable: bool) -> Array:
    buffer, offset, shape, strides = spec
    data = memory[buffer]
    if 0 in shape or not dtype.itemsize:
        return np.empty(shape, dtype)
    if not isinstance(data, np.ndarray):
        data = memory[buffer] = bytes_at(data.data_ptr(), data.nbytes(), data)
    if not writable:
        data.flags.writeable = False
    return np.ndarray(shape, dtype, data, offset, strides)
