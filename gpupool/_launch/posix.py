"""Signalling a worker on Linux and other POSIX systems."""

import contextlib
import io
import os
import signal
import sys

from gpupool._launch.process import LocalProcess
from gpupool._os import platform
from gpupool._os.ipc import pipe

if sys.platform == "win32":
    raise ImportError("this module is for POSIX systems")

_tgkill = None if platform.PORTABLE else getattr(platform.c_library(), "tgkill", None)  # since glibc 2.30


def output_fd(fd: int, stack: contextlib.ExitStack) -> int:
    """`fd`, for a worker to inherit as stdout or stderr, or the null device if the caller has closed it."""
    try:
        os.fstat(fd)
    except OSError:
        return stack.enter_context(io.FileIO(os.devnull, "w")).fileno()
    return fd


class PosixProcess(LocalProcess):
    """A local worker that is stopped by signals, and that dies with the caller through its lifeline."""

    # Whether its id may by now be another process's.
    _is_reaped = False

    def _new_lifeline(self, theirs: contextlib.ExitStack) -> int:
        """The worker's end of a pipe that is never written. When ours closes, the worker's process group is killed."""
        their_end, self._lifeline = pipe()
        self._own(self._lifeline)
        return theirs.enter_context(their_end).fileno()

    def interrupt(self) -> None:
        numbers = [platform.DUMP_SIGNAL]
        if not platform.PORTABLE:  # there the worker interrupts itself after the dump
            numbers.append(signal.SIGINT)
        for number in numbers:
            # To the main thread: any other has no stack of the task's to dump, and no wait of its to end.
            if _tgkill is not None and self.pid is not None:
                _tgkill(self.pid, self.pid, int(number))
            else:
                self._signal(number)

    def terminate(self) -> None:
        if self.pid is None:
            self.kill()
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._lifeline.close()
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.pid is not None and not self._is_reaped:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
