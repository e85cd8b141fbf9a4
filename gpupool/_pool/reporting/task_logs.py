"""The caller's part in `log_dir`. A worker makes and writes each log: see `_worker/output/labels.py`."""

import errno
import os

from gpupool._errors import GPUPoolError, summarise
from gpupool._pool.reporting.output_queue import OutputQueue


def make_folder(folder: str) -> None:
    """At the call, so that a mistake is not found only by every task."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"log_dir cannot be made ({error.strerror})", folder) from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, "log_dir cannot be written to", folder)


class TaskLog:
    """The log of a task's latest run."""

    def __init__(self, path: str, output: OutputQueue) -> None:
        """`output` is that of the rank that runs it."""
        self._path = path
        self._output = output

    def end_with(self, error: BaseException) -> int:
        """The pool has failed this run, as for a crash. Say why in the log, and where that is in the error.

        Returns the mark at which the log has it.
        """
        text = f"\n{summarise(error)}\n"
        if isinstance(error, GPUPoolError):
            error.args = (f"{error}\nIts log is {self._path}",)
        return self._output.add(lambda: self._append(text), len(text))

    def _append(self, text: str) -> None:
        with open(self._path, "ab") as log:
            log.write(text.encode(errors="backslashreplace"))
