"""A worker on Windows, where a thread stands in for the signals that would interrupt it."""

import msvcrt
import os
import sys
import threading
import traceback
from typing import NoReturn

from gpupool._os import platform, win32
from gpupool._protocol.worker_fds import WorkerFds

if sys.platform != "win32":
    raise ImportError("this module is for Windows")


def _dump_main_stack(fd: int) -> None:
    """Write the main thread's stack to `fd`, in the form that `faulthandler` uses."""
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    lines = [f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n' for frame, line in frames]
    os.write(fd, "".join(["Stack (most recent call first):\n", *lines]).encode(errors="replace"))


def _relay_interrupts(event: int, dumps: int) -> None:
    while win32.wait([event], None):
        win32.kernel.ResetEvent(event)
        _dump_main_stack(dumps)
        platform.interrupt_main_thread()


def main(handles: tuple[int, ...], interrupt_event: int, caller: int) -> NoReturn:
    from gpupool._worker_main import startup

    fds = WorkerFds(*handles)
    dumps = msvcrt.open_osfhandle(fds.dumps, os.O_NOINHERIT)
    reports = msvcrt.open_osfhandle(fds.reports, os.O_NOINHERIT)
    relay = threading.Thread(
        target=_relay_interrupts, args=(interrupt_event, dumps), name="gpupool-interrupts", daemon=True
    )
    relay.start()
    startup.run_and_exit(fds._replace(dumps=dumps, reports=reports), caller)
