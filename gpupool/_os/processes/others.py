"""Processes on Windows and macOS, through psutil."""

import contextlib
import os
import sys
import time
from collections.abc import Container

import psutil

from gpupool._os.processes.base import Listed

clock = time.time

if sys.platform == "win32":
    import ctypes
    import functools

    from gpupool._os import win32

    # The system's clock may move only 64 times a second.
    PRECISION = 0.04
    _PROCESS_ID_LIST = 3
    _MOST_IDS = 1024

    @functools.cache
    def _job() -> win32.Handle:
        return win32.Handle(win32.kernel.CreateJobObjectW(None, None))

    def keep_track() -> None:
        """A job of our own, inside the one that our caller holds. No descendant can leave either."""
        win32.kernel.AssignProcessToJobObject(_job().value, win32.THIS_PROCESS)

    def _members() -> list[int]:
        # The first word is two counts of 32 bits: the job's processes, and how many of their ids follow.
        words = (ctypes.c_uint64 * (1 + _MOST_IDS))()
        win32.kernel.QueryInformationJobObject(_job().value, _PROCESS_ID_LIST, words, ctypes.sizeof(words), None)
        return words[1 : 1 + (words[0] >> 32)]

    def recent_ids() -> Container[int]:
        return _members()

    def _sessions() -> dict[int, int]:
        return dict.fromkeys(_members(), os.getpid())

    def _is_zombie(process: psutil.Process) -> bool:
        return False

else:
    PRECISION = 0.0

    def keep_track() -> None:
        """Nothing can be done: orphans are known only by their session."""

    def recent_ids() -> Container[int]:
        return ()

    def _sessions() -> dict[int, int]:
        sessions = {}
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                sessions[pid] = os.getsid(pid)
        return sessions

    def _is_zombie(process: psutil.Process) -> bool:
        return bool(process.status() == psutil.STATUS_ZOMBIE)


def may_have_descendants() -> bool:
    return True


def list_all() -> list[Listed]:
    """On Windows, only this process and its descendants."""
    found = []
    for pid, session in _sessions().items():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            found.append(Listed(pid, process.ppid(), session, process.create_time(), _is_zombie(process)))
    return found


def is_suspended(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    except (psutil.Error, OSError):
        return False


def command(pid: int) -> str:
    try:
        return " ".join(psutil.Process(pid).cmdline())
    except (psutil.Error, OSError):
        return ""
