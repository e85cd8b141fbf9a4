"""Turning a payload back into a value. The codec's pickles name the functions in this module."""

import contextvars
import ctypes
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpupool._common import classes
from gpupool._common.layout import Array
from gpupool._common.loans import Bytes, bytes_at
from gpupool._common.messages import Payload, Spec

CPU = torch.device("cpu")
# One buffer's bytes in this process: our own, on any device, or a borrowed block.
Memory = torch.UntypedStorage | Bytes


class _Load(NamedTuple):
    specs: Sequence[Spec]
    memory: list[Memory]
    device: torch.device
    find_class: Callable[[str], type]
    built: list[torch.Tensor] | None


_current: contextvars.ContextVar[_Load] = contextvars.ContextVar("gpupool load")


def load(
    payload: Payload,
    memory: list[Memory],
    device: torch.device = CPU,
    find_class: Callable[[str], type] = classes.find,
    built: list[torch.Tensor] | None = None,
) -> Any:
    """`memory` has one entry for each of the payload's buffers, already where it belongs.

    Each tensor is added to `built`.
    """
    data, specs, _ = payload
    if specs is None:
        return data
    before = _current.set(_Load(specs, memory, device, find_class, built))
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


def tensor(index: int) -> torch.Tensor:
    current = _current.get()
    buffer, offset, shape, strides, dtype, conj, neg = current.specs[index]
    storage = current.memory[buffer]
    if isinstance(storage, np.ndarray):
        storage = current.memory[buffer] = torch.from_numpy(storage).untyped_storage()
    result = torch.empty(0, dtype=getattr(torch, dtype), device=storage.device)
    result.set_(storage, offset, shape, strides)
    if conj or neg:
        torch._C._set_conj(result, conj)
        torch._C._set_neg(result, neg)
    if current.built is not None:
        current.built.append(result)
    return result


def array(index: int, dtype: np.dtype[Any]) -> Array:
    current = _current.get()
    buffer, offset, shape, strides = current.specs[index]
    memory = current.memory[buffer]
    if 0 in shape or not dtype.itemsize:
        return np.empty(shape, dtype)
    if not isinstance(memory, np.ndarray):
        memory = current.memory[buffer] = bytes_at(memory.data_ptr(), memory.nbytes(), memory)
    return np.ndarray(shape, dtype, memory, offset, strides)
