"""The output of a task that has a `name` or a `log_dir`. Each item of a chunk has its own name and log."""

import contextlib
import os
import sys

from gpupool._os import standard_streams
from gpupool._protocol.messages import Label, LogOpened
from gpupool._worker import tracebacks
from gpupool._worker.output.log_files import LogFiles
from gpupool._worker.output.sender import Sender


class Labels:
    """Puts an item's name before its lines, or sends them to its log, until the next item or the end of the task."""

    def __init__(self, sender: Sender, log_files: LogFiles) -> None:
        self._sender = sender
        self._log_files = log_files
        self._streams = sys.stdout, sys.stderr
        self._undo = contextlib.ExitStack()
        # The name that the user gave the running item, if any.
        self._name: str | None = None
        # The running item's log: its path and descriptor.
        self._log: tuple[str, int] | None = None

    def begin(self, label: Label, index: int) -> None:
        """Raises `GPUPoolError` if the item can have no log."""
        self._sender.end_task()
        self._sender.endings[self] = self._end
        name = label.item_names[index]
        self._name = name if label.is_named else None
        if label.log_dir is None:
            self._sender.prefix = f"[{''.join(one if one.isprintable() else ascii(one)[1:-1] for one in name)}] "
        else:
            self._open_log(label.log_dir, name)

    def _open_log(self, folder: str, name: str) -> None:
        path, fd = self._log = self._log_files.create(folder, name)
        self._undo.callback(os.close, fd)
        self._sender.send(LogOpened(self._sender.ticket, path))
        self._undo.enter_context(standard_streams.redirected_to(fd))
        # Python's own streams have buffers, and those for a Windows console cannot write to a file.
        self._undo.callback(vars(sys).update, __stdout__=sys.__stdout__, __stderr__=sys.__stderr__)
        vars(sys).update(zip(("__stdout__", "__stderr__"), self._streams, strict=True))
        self._sender.has_log = True

    def on_error(self, error: BaseException) -> None:
        """Give the log the traceback, and the error the item's name and the log's path."""
        if self._name is not None:
            tracebacks.add_note(error, f"It was raised in the task {self._name}")
        if self._log is not None:
            path, fd = self._log
            with contextlib.suppress(OSError):
                os.write(fd, f"\n{tracebacks.format_traceback(error)}".encode(errors="backslashreplace"))
            tracebacks.add_note(error, f"Its log is {path}")

    def _end(self) -> None:
        self._sender.prefix = ""
        self._sender.has_log = False
        self._name = self._log = None
        self._undo.close()
