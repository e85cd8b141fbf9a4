"""A shortcut for a payload whose one tensor is small and dense. It gives what the general code would give.

That is the commonest value, and laying it out as one of many would cost more than its task does.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from gpupool._protocol.payloads import TENSOR, TENSORS, Inline, Payload, Spec, make
from gpupool._serialize.decode import CPU, fill
from gpupool._serialize.layout import DTYPE_NAMES, DTYPES, LARGE
from gpupool._shm import shared_ranges

# From a tensor, its address and its size.
ReadGPU = Callable[[torch.Tensor, int, int], bytes]


def pack(data: Any, tensor: torch.Tensor, on_device: bool, read_gpu: ReadGPU | None = None) -> Payload | None:
    """`data` is the payload's. None if the tensor needs the general code."""
    if type(tensor) is not torch.Tensor:  # an array
        return None
    nbytes = tensor.nbytes
    if not 0 < nbytes < LARGE or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    address = tensor.data_ptr()
    if not address or shared_ranges.find(address, nbytes):
        return None
    if tensor.is_cpu:
        buffer = make(Inline, (nbytes, on_device, ctypes.string_at(address, nbytes)))
    elif read_gpu is not None:
        buffer = make(Inline, (nbytes, True, read_gpu(tensor, address, nbytes)))
    else:
        return None
    spec = make(Spec, (0, 0, tuple(tensor.shape), tensor.stride(), DTYPE_NAMES[tensor.dtype], False, False))
    return make(Payload, (TENSORS, data, (spec,), (buffer,)))


def only_buffer(payload: Payload) -> Inline | None:
    """If `allocate` can make the payload's tensor: the bytes to fill it with."""
    encoding, _, specs, buffers = payload
    if encoding == TENSORS and len(specs) == 1:
        buffer = buffers[0]
        _, _, _, _, dtype, is_conj, is_neg = specs[0]
        if type(buffer) is Inline and buffer.nbytes and dtype in DTYPES and not (is_conj or is_neg):
            return buffer
    return None


def allocate(payload: Payload, device: torch.device) -> tuple[Any, torch.Tensor]:
    """The payload's value, and the tensor in it, which has yet to be filled."""
    _, data, (spec,), _ = payload
    tensor = torch.empty_strided(spec.shape, spec.strides, dtype=DTYPES[spec.dtype], device=device)
    return value_with(data, tensor), tensor


def value_with(data: Any, tensor: torch.Tensor) -> Any:
    """From the `data` of a payload that has only this tensor."""
    if data is TENSOR:
        return tensor
    if len(data) == 1:
        return (tensor,)
    return tuple([tensor if member is TENSOR else member for member in data])


def load(payload: Payload, buffer: Inline) -> Any:
    """On the CPU."""
    value, tensor = allocate(payload, CPU)
    fill(tensor.data_ptr(), buffer.data, buffer.nbytes)
    return value
