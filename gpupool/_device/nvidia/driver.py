"""The driver's functions. Unlike the runtime's, a failure of one leaves no error for the next kernel to raise."""

import array
import ctypes
import functools
from collections.abc import Callable
from ctypes import c_size_t, c_uint, c_void_p

import torch

from gpupool._os import platform

_COPY = c_void_p, c_void_p, c_size_t, c_void_p
_SIGNATURES = {
    "cuCtxRecordEvent": (c_void_p, c_void_p),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxWaitEvent": (c_void_p, c_void_p),
    "cuEventElapsedTime": (c_void_p, c_void_p, c_void_p),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuMemHostGetDevicePointer_v2": (c_void_p, c_void_p, c_uint),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuMemcpyBatchAsync_v2": (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoDAsync_v2": _COPY,
    "cuMemcpyDtoHAsync_v2": _COPY,
    "cuMemcpyDtoH_v2": _COPY[:3],
    "cuMemcpyHtoDAsync_v2": _COPY,
    "cuStreamEndCapture": (c_void_p, c_void_p),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamWriteValue32_v2": (c_void_p, c_void_p, c_uint, c_uint),
}
# A `CUmemcpyAttributes` that has sources read in the order of the stream, and the index of its first copy.
_IN_STREAM_ORDER = (c_uint * 6)(1)
_FROM_THE_FIRST = (c_size_t * 1)(0)


@functools.cache
def load() -> ctypes.CDLL:
    driver = ctypes.CDLL(platform.CUDA_DRIVER)
    for name, arguments in _SIGNATURES.items():
        if hasattr(driver, name):
            getattr(driver, name).argtypes = arguments
    return driver


def find_error_reader() -> Callable[[], object]:
    """`cudaGetLastError`, in the runtime that torch has loaded, which raises an unread error at its next kernel."""
    major_version, _, _ = str(torch.version.cuda).partition(".")
    try:
        return ctypes.PyDLL(platform.CUDA_RUNTIME.format(major_version)).cudaGetLastError
    except OSError:  # it is linked into torch, where no other code can leave an error
        return lambda: None


def check(code: int) -> None:
    if code:
        load().cuGetErrorString(code, ctypes.byref(text := ctypes.c_char_p()))
        raise RuntimeError(f"CUDA error: {text.value.decode() if text.value else code}")


def copy_batch(columns: "list[array.array[int]]", stream: int) -> int:
    """Queue many copies, given as their targets, sources and sizes. Returns the driver's error code."""
    addresses = [column.buffer_info()[0] for column in columns]
    code: int = load().cuMemcpyBatchAsync_v2(*addresses, len(columns[0]), _IN_STREAM_ORDER, _FROM_THE_FIRST, 1, stream)
    return code


def new(function: str, *flags: int) -> int:
    """The handle that `function` gives."""
    check(getattr(load(), function)(ctypes.byref(handle := c_void_p()), *flags))
    return handle.value or 0
