"""What a pool could leave behind in this process: workers, descriptors and shared memory."""

import contextlib
import os
from pathlib import Path

import psutil

from gpupool._launch.interpreter import ENTRY
from tests.support.forms import PORTABLE, WINDOWS

if WINDOWS:
    from tests.support import windows

# In Linux's name for a piece of gpupool's shared memory: a file that never had a name, or a memfd.
SHARED = "/dev/shm/#" if PORTABLE else "memfd:gpupool"
_SPAWNED = "exec(sys.stdin.buffer.read())" if WINDOWS else f"{ENTRY}.portable"
# Python's locks and the system's own libraries come and go among the other kinds.
_KINDS_OF_HANDLE = {"File", "Section", "Job", "Process"}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _children(running):
    found = []
    for child in psutil.Process().children():
        # Windows refuses to show the command of a process that is starting or ending.
        with contextlib.suppress(psutil.NoSuchProcess, *([psutil.AccessDenied, OSError] if WINDOWS else [])):
            if running in " ".join(child.cmdline()):
                found.append(child)
    return found


def fork_servers():
    """This process's fork servers."""
    return _children(f"{ENTRY}.forkserver")


def workers():
    """The process ids of this process's workers, and of all that descends from them."""
    spawned = _children(_SPAWNED)
    pids = {worker.pid for worker in spawned}
    for ancestor in fork_servers() + spawned:
        with contextlib.suppress(psutil.NoSuchProcess):
            pids.update(child.pid for child in ancestor.children(recursive=True))
    return pids


def descriptors():
    """What this process has open, by the kernel's name for it."""
    if WINDOWS:
        return {f"{kind} {number}" for kind, number in windows.handles() if kind in _KINDS_OF_HANDLE}
    names = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            names.add(os.readlink(f"/proc/self/fd/{fd}"))
    return names


def count_open():
    """How many descriptors or handles this process has, counting each copy."""
    return len(descriptors() if WINDOWS else os.listdir("/proc/self/fd"))


def shared_memory():
    """The inodes of gpupool's shared memory that this process has mapped. On Windows, the addresses."""
    if WINDOWS:
        return windows.views()
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if SHARED in line}
