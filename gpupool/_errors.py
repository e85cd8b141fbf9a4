"""The errors that gpupool itself raises. A task's own exception comes back as itself."""

import os
import pickle
import re
import sys
import traceback
from concurrent.futures.process import BrokenProcessPool

# How the file of each of our own frames begins.
PACKAGE = os.path.dirname(__file__) + os.sep
# How allocators word a failure that reaches Python as a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"""
    (CUDA|HIP|XPU|MPS\ backend)\ out\ of\ memory    # torch's own, and through TorchScript or torch.compile
    | (CUDA|HIP)\ (driver\ )?error:\ out\ of\ memory
    | Triton\ Error\ \[(CUDA|HIP)\]:.*out\ of\ memory
    | CUDA_ERROR_OUT_OF_MEMORY | cudaErrorMemoryAllocation | hipErrorOutOfMemory
    | (_STATUS|CUFFT|HIPFFT)_ALLOC_FAILED    # cuBLAS, cuDNN 8, cuSOLVER, cuSPARSE, cuFFT and ROCm's ports
    | CUDNN_STATUS_INTERNAL_ERROR_(DEVICE|HOST)_ALLOCATION_FAILED
    | miopenStatusAllocFailed | rocblas_status_memory_error
    | DefaultCPUAllocator:\ (can't\ allocate|not\ enough\ memory)    # the second is Windows'
    | RESOURCE_EXHAUSTED:\ Out\ of\ memory    # JAX
    """,
    re.VERBOSE,
)
# What torch says in one rank of a group when another has died, or has closed the group.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by|gloo.transport|ncclRemoteError|NCCL communicator was aborted|remote process exited"
)
# How long such an error waits for the other rank's, which is the real one but may take longer to arrive.
SECONDS_FOR_THE_CAUSE = 5.0


class GPUPoolError(Exception):
    """The base of gpupool's errors."""


class _TaskError(GPUPoolError):
    """The base of the errors that name a task's function, its worker's device, and that worker's stack."""

    def __init__(self, message: str, *, function: str = "", device: str = "", stack: str = "") -> None:
        super().__init__(message)
        self.function = function
        self.device = device
        self.stack = stack


class WorkerCrashedError(_TaskError):
    """The worker died, or lost its CUDA context, while it ran this task.

    `exitcode` is negative for a signal, and None where it is not known.
    """

    exitcode: int | None = None


class TaskTimeoutError(_TaskError):
    """The task ran for longer than `task_timeout`.

    It is no `TimeoutError`: a loop that polls `result(timeout=...)` would take that for "not yet".
    """

    timeout: float = 0.0


class TaskInterruptedError(_TaskError):
    """The task was running when it or its pool was interrupted."""


class BrokenPoolError(GPUPoolError, BrokenProcessPool):
    """The pool has no worker left, and will run nothing more."""


class Terminated(BrokenPoolError):
    """What running tasks get when the user ends the workers."""


class WrongRows(GPUPoolError):
    """A function of a batch did not return one row for each of its rows. That is its own fault, and no row's."""


class CheckpointError(GPUPoolError):
    """A checkpoint cannot be used. What it holds is unchanged."""


class TransferError(GPUPoolError, pickle.PicklingError):
    """A value could not be pickled on one side, or rebuilt on the other."""


class MissingModuleError(TransferError, ModuleNotFoundError):
    """A worker cannot find a module that a value or function comes from."""


class RemoteTraceback(Exception):
    """The `__cause__` of a task's exception: the traceback as the worker saw it."""


def summarise(error: BaseException) -> str:
    """One line for an exception whose `__str__` cannot be trusted."""
    try:
        text = str(error)
    except Exception:
        text = "<unprintable>"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def summarise_with_origin(error: BaseException) -> str:
    """Summarise an error from unpickling, with the first of the user's functions or methods that it came through."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            owner = type(frame.f_locals["self"]).__qualname__ + "." if "self" in frame.f_locals else ""
            return f"{summarise(error)}, in {owner}{frame.f_code.co_name}"
    return summarise(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch, a library under it, CuPy or JAX failed to allocate memory.

    Python's own `MemoryError` does not count: it is about the machine, so no other device would do better.
    """
    import torch  # not above, so that importing gpupool does not

    cupys_error = getattr(sys.modules.get("cupy.cuda.memory"), "OutOfMemoryError", torch.OutOfMemoryError)
    if isinstance(error, (torch.OutOfMemoryError, cupys_error)):
        return True
    text = error.args[0] if isinstance(error, RuntimeError) and error.args else None
    if not isinstance(text, str):
        return False
    # TorchScript and a DataLoader quote a traceback, whose indented lines are source code and may say anything.
    return any(_OUT_OF_MEMORY.search(line) for line in text.splitlines() if not line.startswith((" ", "\t")))


def is_gpu_full(error: BaseException) -> bool:
    """Whether the GPU had no memory for this process, or is in exclusive mode and has another."""
    return is_out_of_memory(error) or "busy or unavailable" in summarise(error)


def is_lost_peer(error: BaseException) -> bool:
    """Whether a rank's error only echoes the failure of another. Asking runs none of the user's code."""
    if not issubclass(type(error), RuntimeError) or issubclass(type(error), GPUPoolError):
        return False
    args = vars(BaseException)["args"].__get__(error)
    return bool(args) and type(args[0]) is str and _LOST_PEER.search(args[0]) is not None
