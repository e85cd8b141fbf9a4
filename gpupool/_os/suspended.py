"""Whether a process has been suspended, as by SIGSTOP. That tells a frozen worker from one that is only slow."""

import os
import sys

from gpupool._os import platform


def is_suspended(pid: int) -> bool:
    """False where the system does not say: on Windows, and on macOS before Python 3.13.

    A debugger's or a profiler's hold on a process does not count. Outside Linux, it must be a child of this one.
    """
    try:
        if sys.platform == "linux" and not platform.PORTABLE:
            with open(f"/proc/{pid}/stat", "rb") as file:
                _, _, after_name = file.read().rpartition(b") ")
            return after_name.startswith(b"T")
        if sys.platform != "win32" and hasattr(os, "waitid"):
            return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except OSError:  # it has ended
        pass
    return False
