"""Processes on Linux, from /proc."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Container
from pathlib import Path

from gpupool._os import platform
from gpupool._os.processes.base import Listed

if sys.platform != "linux":
    raise ImportError("this module is for Linux")

_TICK = 1 / os.sysconf("SC_CLK_TCK")
PRECISION = 2 * _TICK
# More than can start within `PRECISION`, and far fewer than it takes for ids to be used again.
_RECENT_IDS = 8192


def clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def keep_track() -> None:
    """Nothing is needed: orphans keep their session, and a forked worker adopts them."""


def may_have_descendants() -> bool:
    if platform.PORTABLE:  # there an orphan is no child
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


@functools.cache
def _last_id_file() -> int:
    return os.open("/proc/sys/kernel/ns_last_pid", os.O_RDONLY)


def recent_ids() -> Container[int]:
    """Ids are given out in order, to threads too."""
    try:
        last = int(os.pread(_last_id_file(), 16, 0))
    except (OSError, ValueError):  # not every kernel or sandbox has it
        if not may_have_descendants():
            return ()
        thread = threading.Thread()
        thread.start()
        thread.join()
        last = thread.native_id or 0
    return range(last - _RECENT_IDS, last + 1)


def _status(pid: int) -> list[bytes]:
    """The fields that follow its command, which is in brackets and may hold anything."""
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read(1024).rpartition(b")")[2].split()


def list_all() -> list[Listed]:
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, ValueError):
            state, parent, _, session, *rest = _status(pid)
            found.append(Listed(pid, int(parent), int(session), int(rest[15]) * _TICK, state == b"Z"))
    return found


def is_suspended(pid: int) -> bool:
    """A debugger's or a profiler's hold on it does not count."""
    try:
        return _status(pid)[:1] == [b"T"]
    except OSError:  # it has ended
        return False


def command(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
    except OSError:
        return ""
