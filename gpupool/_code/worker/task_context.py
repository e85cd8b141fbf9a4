"""Giving each task the context of its call (path, folder, settings, log levels), whatever the last task did."""

import contextlib
import importlib
import logging
import os
import pickle
import sys
import time
from collections.abc import Iterator

import torch

from gpupool._code.settings.watcher import watch
from gpupool._code.settings.worker import WorkerSettings
from gpupool._code.worker import folder
from gpupool._code.worker.reloads import Reloader
from gpupool._internals import of_torch
from gpupool._protocol.code import CallerContext

# How long `get_ready` holds good. After that, the folder may have been replaced.
_SECONDS_READY = 0.1


class TaskContext:
    """This worker's state, as its tasks should find it. Each item runs between `enter` and `leave`."""

    def __init__(self, reloader: Reloader, is_remote: bool) -> None:
        self._reloader = reloader
        self._is_remote = is_remote
        # The `CallerContext` that was last adopted.
        self._pickled = b""
        # Until then, `enter` has been done in advance. Otherwise 0.
        self._ready_until = 0.0
        self._log_levels: dict[str, int] = {}
        # Those of the caller's root logger.
        self.log_files: list[str] = []

        # `sys.path`, but for what tasks have added to it.
        self._path = list(sys.path)
        # Another machine has its packages in its own places.
        self._local_path = self._path if is_remote else []

        self.settings = WorkerSettings()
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
        try:
            is_in_folder = os.getcwd() == self._folder
        except OSError:
            is_in_folder = False
        if not is_in_folder:
            self._change_folder()
        if watch.poll() != self.settings.signs:
            self.settings.apply()

    def _change_folder(self) -> None:
        # Another machine may simply lack the caller's folder.
        is_missing = self._is_remote and self._folder != folder.DELETED and not os.path.isdir(self._folder)
        folder.change_to("/" if is_missing else self._folder)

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
        """Around another call in the middle of a task, which then has its own context, folder and settings back."""
        pickled = self._pickled
        settings = watch.snapshot()
        tasks_folder = folder.current()
        try:
            yield
        finally:
            self.enter(pickled)
            folder.change_to(tasks_folder)
            watch.restore(settings)

    def keep(self) -> None:
        """Call it after the initializer, so that what that has set stays."""
        self.settings.keep()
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
        self.settings.adopt(context.settings)
        self.inference = self.settings.inference
        self.log_files = context.log_files
        for name in self._log_levels.keys() | context.log_levels.keys():
            level = context.log_levels.get(name)
            if level != self._log_levels.get(name):
                logging.getLogger(name).setLevel(level or logging.NOTSET)
        self._log_levels = context.log_levels
        self._change_folder()  # a reload looks for its module again, maybe by a relative path
        self._reloader.catch_up(context.generations)
