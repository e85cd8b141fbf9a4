"""A worker that starts as a new interpreter, on any POSIX system."""

import os
import signal
import subprocess
import sys
from typing import NoReturn

from gpupool._protocol.worker_fds import WorkerFds

if sys.platform == "win32":
    raise ImportError("this module is for POSIX systems")

# Waits for the caller's end of the lifeline to close, then kills the whole group: the worker, its children, and itself.
# A process of its own needs neither the GIL nor anything that only Linux has. It outlives the shell that starts it,
# so it is no child of the worker's.
_WATCHDOG = "exec 3<&0; (trap '' INT TERM HUP; read _ <&3; kill -KILL 0) >/dev/null 2>&1 &"


def main(fds: tuple[int, ...], lifeline: int) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the thread that started us may block some, as Ray's do
    for fd in fds:
        os.set_inheritable(fd, False)
    os.set_blocking(lifeline, True)
    subprocess.run(["/bin/sh", "-c", _WATCHDOG], stdin=lifeline, check=True)
    os.close(lifeline)
    from gpupool._worker_main import startup  # it imports torch, which takes too long to go unwatched

    startup.run_and_exit(WorkerFds(*fds))
