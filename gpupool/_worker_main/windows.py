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


def _dump(fd: int) -> None:
    """The main thread's stack, as `faulthandler` writes one."""
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    lines = [f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n' for frame, line in frames]
    os.write(fd, "".join(["Stack (most recent call first):\n", *lines]).encode(errors="replace"))


def _relay_interrupts(event: int, dumps: int) -> None:
    while win32.wait([event], None):
        win32.kernel.ResetEvent(event)
        _dump(dumps)
        platform.interrupt_main_thread()


def main(handles: tuple[int, ...], interrupts: int, caller: int) -> NoReturn:
    from gpupool._worker_main import startup

    ends = WorkerFds(*handles)
    dumps = msvcrt.open_osfhandle(ends.dumps, os.O_NOINHERIT)
    threading.Thread(target=_relay_interrupts, args=(interrupts, dumps), name="gpupool-interrupts", daemon=True).start()
    startup.run_and_exit(ends._replace(dumps=dumps), caller)
