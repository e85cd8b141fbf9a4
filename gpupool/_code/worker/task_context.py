"""Giving each task the context of its call, whatever the last task did to them."""

import contextlib
import importlib
import logging
import os
import pickle
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from gpupool._code import torch_modes
from gpupool._code.worker.reloads import Reloader
from gpupool._protocol.code import CallerContext

# After that, the folder may have been replaced.
_SECONDS_READY = 0.1


def _default_device() -> Any:
    """An object that is replaced whenever the default device is set."""
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


class TaskContext:
    def __init__(self, imports: Reloader, is_remote: bool) -> None:
        self._imports = imports
        self._log_levels: dict[str, int] = {}
        self._data, self._ready_until = b"", 0.0
        self._path = list(sys.path)
        # Another machine has its packages in its own places.
        self._own_path = self._path if is_remote else []
        # Torch's defaults, and what they are in this worker once the initializer has run.
        self._defaults = self._own = self._modes = torch_modes.read()
        self._device, self._threads = _default_device(), torch.get_num_threads()
        self._folder = self._callers_folder = ""
        # The initializer's folder, and the caller's folder that it stands in for.
        self._moved: dict[str, str] = {}

    @property
    def inference(self) -> bool:
        return bool(self._modes[torch_modes.INFERENCE])

    def get_ready(self, data: bytes) -> None:
        """Do the next `enter` now, while the GPU is busy. No task may run in between."""
        if data == self._data:
            self.enter(data)
            self._ready_until = time.perf_counter() + _SECONDS_READY

    def enter(self, data: bytes) -> None:
        if self._ready_until:
            is_ready, self._ready_until = time.perf_counter() < self._ready_until, 0.0
            if is_ready and data == self._data:
                return
        if data != self._data:
            self._adopt(CallerContext(*pickle.loads(data)))
            self._data = data
        self._change_folder()
        torch_modes.write(self._modes)

    def _change_folder(self) -> None:
        try:
            os.chdir(self._folder)
        except OSError:  # the caller is in a folder that has been deleted
            os.chdir("/")

    def leave(self) -> None:
        torch.clear_autocast_cache()
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        if _default_device() is not self._device:
            torch.set_default_device(self._device and self._device.device)
            self._device = _default_device()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For another call in the middle of a task."""
        data, now, folder = self._data, torch_modes.read(), os.getcwd()
        try:
            yield
        finally:
            self.enter(data)
            os.chdir(folder)
            torch_modes.write(now)

    def keep(self) -> None:
        """What the initializer has set stays."""
        self._own = torch_modes.overlay(self._defaults, self._modes, torch_modes.read())
        self._device, self._threads = _default_device(), torch.get_num_threads()
        with contextlib.suppress(OSError):
            self._moved[self._callers_folder] = os.getcwd()
        self._data = b""

    def _adopt(self, context: CallerContext) -> None:
        added = [entry for entry in sys.path if entry not in self._path and entry not in context.path]
        self._path = self._own_path + context.path
        sys.path[:] = added + self._path
        importlib.invalidate_caches()
        self._callers_folder = context.folder
        self._folder = self._moved.get(context.folder, context.folder)
        self._modes = torch_modes.overlay(self._own, self._defaults, context.modes)
        for name in self._log_levels.keys() | context.log_levels.keys():
            if (level := context.log_levels.get(name)) != self._log_levels.get(name):
                logging.getLogger(name).setLevel(level or logging.NOTSET)
        self._log_levels = context.log_levels
        self._change_folder()  # a reload looks for its module again, maybe by a relative path
        self._imports.catch_up(context.generations)
