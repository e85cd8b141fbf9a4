"""Importing a pool's `preload` modules: once in a fork server where there is one, and otherwise in each worker."""

import contextlib
import ctypes
import importlib
import os
from collections.abc import Iterable

import torch

from gpupool._device.nvidia import driver
from gpupool._errors import GPUPoolError

# With it, `torch.cuda.is_available()`, which many libraries call as they load, leaves the driver alone.
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
# Forks inherit it.
_initialised_cuda: str | None = None


def _is_cuda_initialised() -> bool:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return True
    if torch.version.cuda:  # another library may have woken the driver
        with contextlib.suppress(OSError):
            return not driver.load().cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return False


def import_one(name: str) -> None:
    global _initialised_cuda
    if _initialised_cuda is None:
        was_set = _ASK_NVML in os.environ
        os.environ.setdefault(_ASK_NVML, "1")
        try:
            importlib.import_module(name)
        finally:
            if not was_set:
                os.environ.pop(_ASK_NVML, None)
            if _is_cuda_initialised():
                _initialised_cuda = name


def import_all(names: Iterable[str]) -> None:
    """In a worker. Whatever its server could not import fails again here, where the caller hears of it."""
    for name in names:
        import_one(name)
        if _initialised_cuda is not None:
            raise GPUPoolError(
                f"importing {_initialised_cuda} initialises CUDA, so it cannot be in preload: no worker could then be "
                "given a GPU of its own. Import it in a task or the initializer."
            )
