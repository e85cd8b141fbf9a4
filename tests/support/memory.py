"""Which memory a tensor or array really lives in, as the system sees it."""

import contextlib
import gc
import os
from pathlib import Path

import torch

from gpupool._shm import shared_ranges
from tests.support import leaks
from tests.support.forms import WINDOWS
from tests.support.gates import eventually

if WINDOWS:
    from tests.support import windows


def _backing_on_windows(address):
    """Windows tells neither where in a file a view begins, nor which memory it shows unless given its handle."""
    if (view := windows.view_at(address)) is None:
        return None
    if file := windows.file_at(address):
        return file, None
    found = shared_ranges.find(address, 1)
    return windows.name_of(found[0].fd) if found else (os.getpid(), view), address - view


def backing(data):
    """The inode and offset of the first element, equal wherever it is mapped. None for a process's own memory."""
    address = data.data_ptr() if isinstance(data, torch.Tensor) else data.ctypes.data
    if WINDOWS:
        return _backing_on_windows(address)
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode, *_ = line.split()
        start, end = (int(edge, 16) for edge in span.split("-"))
        if start <= address < end and int(inode):
            return int(inode), int(offset, 16) + address - start
    return None


def holders(inode):
    """Those of this process and its workers that have this shared memory mapped or open."""
    pids, found = {os.getpid(), *leaks.workers()}, set()
    if WINDOWS:
        return {pid for pid in pids if inode in windows.sections_of(pid)}
    for pid in pids:
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
            if any(leaks.SHARED in line and int(line.split()[4]) == inode for line in lines):
                found.add(pid)
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if leaks.SHARED in os.readlink(link) and link.stat().st_ino == inode:
                        found.add(pid)
    return found


def wait_until_freed(inode):
    def freed():
        if not holders(inode):
            return True
        gc.collect()

    eventually(freed, "the memory to be freed", patience=10)
