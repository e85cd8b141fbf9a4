"""Run Python functions on every GPU of a machine.

    with GPUPoolExecutor() as ex:
        results = list(ex.map(fn, items))

Importing this package starts nothing, and does not import torch.
"""

import importlib as _importlib
import typing as _typing

from gpupool import _stored_names
from gpupool._code.per_worker import per_worker
from gpupool._errors import (
    BrokenPoolError,
    CheckpointError,
    GPUPoolError,
    TaskInterruptedError,
    TaskTimeoutError,
    TransferError,
    WorkerCrashedError,
)
from gpupool._executor import GPUPoolExecutor
from gpupool._features.reports import report
from gpupool._features.share import share
from gpupool._features.split_on_oom import split_on_oom
from gpupool._features.stats.stats import Stats
from gpupool._submitter import ExecutorView
from gpupool._worker_info import WorkerInfo, current_worker

__all__ = [
    "BrokenPoolError",
    "CheckpointError",
    "ExecutorView",
    "GPUPoolError",
    "GPUPoolExecutor",
    "Predictor",
    "Stats",
    "Stream",
    "TaskFuture",
    "TaskInterruptedError",
    "TaskTimeoutError",
    "TransferError",
    "WorkerCrashedError",
    "WorkerInfo",
    "current_worker",
    "per_worker",
    "report",
    "share",
    "split_on_oom",
]

if _typing.TYPE_CHECKING:
    from gpupool._features.batched.predictor import Predictor
    from gpupool._features.stream.caller import Stream
    from gpupool._pool.future import TaskFuture
else:
    # Their modules import torch, so each is loaded when it is first asked for.
    _LAZY = {
        "Predictor": "gpupool._features.batched.predictor",
        "Stream": "gpupool._features.stream.caller",
        "TaskFuture": "gpupool._pool.future",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *_LAZY])


_stored_names.register_aliases()
