"""`logging.basicConfig` in a worker. The real one would do nothing, since the root logger has gpupool's handler."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from gpupool._code.worker.task_context import TaskContext
from gpupool._worker.output.sender import Sender


def file_of(handler: logging.Handler) -> str:
    return getattr(handler, "baseFilename", "")


class LogSetup(NamedTuple):
    """What one call has done to the root logger."""

    added: list[logging.Handler]
    # By `force=True`.
    removed: list[logging.Handler]
    level: int
    level_before: int
    # Handlers that the user has made are not ours to close: the next task may bring them again.
    owns_handlers: bool


class BasicConfig:
    """Replaces `logging.basicConfig`. Like a setting, what a task sets up with it ends with that task.

    As in a plain loop, it does nothing where logging is already set up, in either process, unless it names a new file.
    """

    def __init__(self, forwarder: logging.Handler, sender: Sender, get_context: Callable[[], TaskContext]) -> None:
        self._forwarder = forwarder
        self._sender = sender
        self._get_context = get_context
        self._real = logging.basicConfig
        self._files_opened: set[str] = set()
        # The running task's.
        self.setup: LogSetup | None = None

        @functools.wraps(self._real)
        def basic_config(**options: Any) -> None:
            self._configure(options)

        logging.basicConfig = basic_config

    def keep(self) -> None:
        self.setup = None

    def put_in_place(self, setup: LogSetup) -> None:
        self.setup = setup
        _swap(setup.removed, setup.added, setup.level)

    def set_aside(self) -> LogSetup | None:
        setup, self.setup = self.setup, None
        if setup is not None:
            _swap(setup.added, setup.removed, setup.level_before)
        return setup

    def undo(self) -> None:
        setup = self.set_aside()
        if setup is not None and setup.owns_handlers:
            for handler in setup.added:
                handler.close()

    def _own_handlers(self) -> list[logging.Handler]:
        return [handler for handler in logging.root.handlers if handler is not self._forwarder]

    def _configure(self, options: dict[str, Any]) -> None:
        context = self._get_context()
        if context.settings.is_loading:  # by a module that has already done so in the caller
            return
        file = os.path.abspath(options["filename"]) if options.get("filename") else None
        callers_files = [] if self._sender.has_log else context.log_files  # those that get this task's records
        if not (options.get("force") or self._is_needed(file, options, callers_files)):
            return
        self.undo()  # several items of a map may run as one task, each with a file of its own
        if file in self._files_opened or file in context.log_files:
            options["filemode"] = "a"  # or it would erase what earlier tasks wrote
        self.put_in_place(self._try_out(options))
        if file is not None:
            self._files_opened.add(file)
        if context.settings.is_setting_up:
            self.keep()

    def _is_needed(self, file: str | None, options: dict[str, Any], callers_files: list[str]) -> bool:
        if file is None:
            return not self._own_handlers() and ("handlers" in options or not callers_files)
        return file not in [*callers_files, *map(file_of, self._own_handlers())]

    def _try_out(self, options: dict[str, Any]) -> LogSetup:
        """What the real function does to a root logger with no handlers."""
        root = logging.root
        removed = self._own_handlers() if options.get("force") else []
        handlers, level = root.handlers, root.level
        root.handlers = []
        try:
            self._real(**options)
            return LogSetup(root.handlers, removed, root.level, level, not options.get("handlers"))
        finally:
            root.handlers = handlers
            root.setLevel(level)


def _swap(old: list[logging.Handler], new: list[logging.Handler], level: int) -> None:
    for handler in old:
        logging.root.removeHandler(handler)
    for handler in new:
        logging.root.addHandler(handler)
    logging.root.setLevel(level)
