"""The module names under which gpupool's own classes and functions stand in what users have stored.

A pickle finds a class by its module's name. A checkpoint also hashes that name into the key of every result whose
arguments mention the class, so under another name those would be computed again, in silence. Whatever a user can
hold is therefore listed here with the first module that it was released in, however it has moved since.
"""

import importlib
import sys
import types

# By the stored name of a module: where its contents are now, and their names.
_MOVED = {
    "gpupool._common.errors": (
        "gpupool._errors",
        "BrokenPoolError CheckpointError GPUPoolError MissingModuleError RemoteTraceback TaskInterruptedError "
        "TaskTimeoutError TransferError WorkerCrashedError _TaskError",
    ),
    "gpupool._common.identity": ("gpupool._worker_info", "WorkerInfo current_worker"),
    "gpupool._common.loaders": ("gpupool._code.per_worker", "Loader per_worker"),
    "gpupool._common.predictor": ("gpupool._features.batched.predictor", "Predictor"),
    "gpupool._common.splitting": ("gpupool._features.split_on_oom", "_call split_on_oom"),
    "gpupool._common.stacking": ("gpupool._errors", "WrongRows"),
    "gpupool._parent.executor": ("gpupool._executor", "GPUPoolExecutor"),
    "gpupool._parent.failures": ("gpupool._errors", "Terminated"),
    "gpupool._parent.stats": ("gpupool._features.stats.stats", "Stats WorkerStats"),
    "gpupool._parent.streams": ("gpupool._features.stream.caller", "Stream"),
    "gpupool._share": ("gpupool._features.share", "share"),
}
_STORED_MODULES = {(module, name): stored for stored, (module, names) in _MOVED.items() for name in names.split()}


def stored_module(module: str, qualname: str) -> str:
    """What to hash or store in place of `module`. For anything that is not gpupool's, it is `module` itself."""
    return _STORED_MODULES.get((module, qualname.partition(".")[0]), module)


def _alias(stored: str, module: str, names: list[str]) -> types.ModuleType:
    def find(name: str) -> object:
        if name not in names:
            raise AttributeError(f"module {stored!r} has no attribute {name!r}")
        return getattr(importlib.import_module(module), name)  # only now, since some of them import torch

    alias = types.ModuleType(stored)
    vars(alias)["__getattr__"] = find
    return alias


def register_aliases() -> None:
    """Let a pickle import each stored name. To do so it imports gpupool first, which calls this."""
    for stored, (module, names) in _MOVED.items():
        package = stored.rpartition(".")[0]
        sys.modules.setdefault(package, types.ModuleType(package))
        sys.modules[stored] = _alias(stored, module, names.split())
