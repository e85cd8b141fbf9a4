"""Run Python functions on every GPU of a machine.

    with GPUPoolExecutor() as ex:
        results = list(ex.map(fn, items))

Importing this package starts nothing, and does not import torch.
"""

from gpupool._common.errors import (
    BrokenPoolError,
    GPUPoolError,
    TaskInterruptedError,
    TaskTimeoutError,
    WorkerCrashedError,
)
from gpupool._common.identity import current_worker
from gpupool._common.loaders import per_worker
from gpupool._common.splitting import split_on_oom
from gpupool._parent.executor import GPUPoolExecutor
from gpupool._share import share

__all__ = [
    "BrokenPoolError",
    "GPUPoolError",
    "GPUPoolExecutor",
    "TaskInterruptedError",
    "TaskTimeoutError",
    "WorkerCrashedError",
    "current_worker",
    "per_worker",
    "share",
    "split_on_oom",
]
