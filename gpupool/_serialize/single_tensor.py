"""One small, plain, dense tensor. It is the commonest value, and the general codec would cost more than its task."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from gpupool._protocol.messages import Payload
from gpupool._serialize.decode import CPU
from gpupool._serialize.layout import DTYPE_NAMES, LARGE
from gpupool._serialize.torch_reducers import is_bare
from gpupool._shm import shared_ranges

# Stands where a payload has its pickle. As a map's item, the tensor is the one argument.
MARK = None
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def pack(value: Any, on_device: bool, read_gpu: Callable[[int, int], bytes | None] | None = None) -> Payload | None:
    """None for any other value."""
    if not is_bare(value) or not 0 < (nbytes := value.nbytes) < LARGE or not value.is_contiguous():
        return None
    address = value.data_ptr()
    if value.is_conj() or value.is_neg() or not address or shared_ranges.find(address, nbytes):
        return None
    data = ctypes.string_at(address, nbytes) if value.is_cpu else read_gpu and read_gpu(address, nbytes)
    if data is None:
        return None
    return MARK, ((tuple(value.shape), value.stride(), DTYPE_NAMES[value.dtype]),), ((data, nbytes, on_device),)


def blank(payload: Any, device: torch.device) -> torch.Tensor:
    shape, strides, dtype = payload[1][0]
    return torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device=device)


def load(payload: Any) -> torch.Tensor:
    """On the CPU."""
    tensor = blank(payload, CPU)
    data, nbytes, _ = payload[2][0]
    ctypes.memmove(tensor.data_ptr(), data, nbytes)
    return tensor
