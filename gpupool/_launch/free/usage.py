"""Whether others are using a GPU, as NVIDIA's management library (NVML) says. Asking does not initialise CUDA."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpupool._errors import GPUPoolError
from gpupool._internals import of_torch
from gpupool._launch.discovery import GPU
from gpupool._os.machine import size_in_words

# More than an unused GPU shows, and less than a CUDA context takes.
_IDLE_BYTES = 96 << 20
# Programs that draw on it, such as a desktop, may have one part in this many of its memory.
_SHARE_FOR_DISPLAY = 10


class UnreadableError(GPUPoolError):
    """NVML cannot say who is using a GPU."""


@contextlib.contextmanager
def _open_nvml() -> Iterator[Any]:
    try:
        import pynvml
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "devices='free' needs NVIDIA's nvidia-ml-py: install that, or gpupool's `free` extra",
            name="pynvml",
        ) from None
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise UnreadableError(f"NVML says: {error}") from None


def _processes(nvml: Any, ask: Callable[[Any], list[Any]], handle: Any) -> dict[int, int | None]:
    """The bytes that each has, by its id. Windows does not tell the bytes, and a container may hide the processes."""
    try:
        return {process.pid: process.usedGpuMemory for process in ask(handle)}
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
        return {}


def _take_out_this_process(gpu: GPU, computing: dict[int, int | None]) -> int:
    """Returns its bytes. In a container NVML may know it by another id."""
    if not (torch.cuda.is_initialized() and of_torch.has_context(gpu.number)):  # type: ignore[no-untyped-call]
        return 0
    pid = next(iter(computing)) if len(computing) == 1 else os.getpid()
    return computing.pop(pid, 0) or 0


def other_use(gpu: GPU) -> str | None:
    """What makes it not free, if anything: the end of a sentence that begins with its name."""
    identity = gpu.identity
    if not identity.uuid:
        raise UnreadableError("NVIDIA's driver does not know this GPU")
    with _open_nvml() as nvml:
        handle = nvml.nvmlDeviceGetHandleByUUID(f"{'MIG' if identity.is_mig else 'GPU'}-{identity.uuid}".encode())
        computing = _processes(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle)
        drawing = _processes(nvml, nvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
        try:
            # The first version would count what the driver keeps for itself.
            memory = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
            used, total = memory.used, memory.total
        except nvml.NVMLError_NotSupported:  # its memory is the machine's
            used = total = 0
    used -= _take_out_this_process(gpu, computing)
    # Windows lists every program with a window under both kinds.
    if users := sorted(computing.keys() - drawing.keys()):
        return f"is used by process {', '.join(map(str, users))}"
    for_display = sum(total if nbytes is None else nbytes for nbytes in drawing.values())
    if used > _IDLE_BYTES + min(for_display, total // _SHARE_FOR_DISPLAY):
        return f"has {size_in_words(used)} in use"
    return None
