"""Giving each task the context of its call (path, folder, torch modes, log levels), whatever the last task did."""

import contextlib
import importlib
import logging
import os
import pickle
import sys
import time
from collections.abc import Iterator

import torch

from gpupool._code import torch_modes
from gpupool._code.worker.reloads import Reloader
from gpupool._internals import of_torch
from gpupool._protocol.code import CallerContext

# How long `get_ready` holds good. After that, the folder may have been replaced.
_SECONDS_READY = 0.1


class TaskContext:
    """This worker's settings, as its tasks should find them. Each item runs between `enter` and `leave`.

    A torch mode is the caller's where that differs from torch's default, and otherwise as the initializer left it.
    """

    def __init__(self, reloader: Reloader, is_remote: bool) -> None:
        self._reloader = reloader
        # The `CallerContext` that was last adopted.
        self._pickled = b""
        # Until then, `enter` has been done in advance. Otherwise 0.
        self._ready_until = 0.0
        self._log_levels: dict[str, int] = {}

        # `sys.path`, but for what tasks have added to it.
        self._path = list(sys.path)
        # Another machine has its packages in its own places.
        self._local_path = self._path if is_remote else []

        # Torch's defaults; this worker's, once the initializer has run; and the running task's.
        self._default_modes = torch_modes.read()
        self._own_modes = self._default_modes
        self._modes = self._default_modes
        self.inference = False
        # What `leave` goes back to.
        self._device = of_torch.default_device_mode()
        self._threads = torch.get_num_threads()

        self._folder = ""
        self._callers_folder = ""
        # Where the initializer moved to, by the caller's folder at the time, which it stands in for.
        self._initializers_folder: dict[str, str] = {}

    def get_ready(self, pickled: bytes) -> None:
        """Do the next `enter` now, while the GPU is busy. No task may run in between."""
        if pickled == self._pickled:
            self.enter(pickled)
            self._ready_until = time.perf_counter() + _SECONDS_READY

    def enter(self, pickled: bytes) -> None:
        """Put in place the context that a `Run` carries."""
        if self._ready_until:
            is_ready = time.perf_counter() < self._ready_until
            self._ready_until = 0.0
            if is_ready and pickled == self._pickled:
                return
        if pickled != self._pickled:
            self._adopt(CallerContext(*pickle.loads(pickled)))
            self._pickled = pickled
        self._change_folder()
        torch_modes.write(self._modes)

    def _change_folder(self) -> None:
        try:
            os.chdir(self._folder)
        except OSError:  # the caller is in a folder that has been deleted
            os.chdir("/")

    def leave(self) -> None:
        """Undo what a task may have set that the next `enter` would not."""
        torch.clear_autocast_cache()
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        if of_torch.default_device_mode() is not self._device:
            torch.set_default_device(self._device and self._device.device)
            self._device = of_torch.default_device_mode()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Around another call in the middle of a task, which afterwards has its own context, folder and modes back."""
        pickled = self._pickled
        modes = torch_modes.read()
        folder = os.getcwd()
        try:
            yield
        finally:
            self.enter(pickled)
            os.chdir(folder)
            torch_modes.write(modes)

    def keep(self) -> None:
        """Call it after the initializer, so that what that has set stays."""
        self._own_modes = torch_modes.overlay(self._default_modes, self._modes, torch_modes.read())
        self._device = of_torch.default_device_mode()
        self._threads = torch.get_num_threads()
        with contextlib.suppress(OSError):
            self._initializers_folder[self._callers_folder] = os.getcwd()
        self._pickled = b""  # so that the next context is adopted afresh, over these

    def _adopt(self, context: CallerContext) -> None:
        added_by_tasks = [entry for entry in sys.path if entry not in self._path and entry not in context.path]
        self._path = self._local_path + context.path
        sys.path[:] = added_by_tasks + self._path
        importlib.invalidate_caches()
        self._callers_folder = context.folder
        self._folder = self._initializers_folder.get(context.folder, context.folder)
        self._modes = torch_modes.overlay(self._own_modes, self._default_modes, context.modes)
        self.inference = self._modes[torch_modes.INFERENCE]
        for name in self._log_levels.keys() | context.log_levels.keys():
            level = context.log_levels.get(name)
            if level != self._log_levels.get(name):
                logging.getLogger(name).setLevel(level or logging.NOTSET)
        self._log_levels = context.log_levels
        self._change_folder()  # a reload looks for its module again, maybe by a relative path
        self._reloader.catch_up(context.generations)
