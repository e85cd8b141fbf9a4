"""What a pool could leave behind in this process: workers, descriptors and shared memory."""

import contextlib
import os
from pathlib import Path

import psutil


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def fork_servers():
    """This process's fork servers."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "gpupool._worker.launcher.server" in " ".join(child.cmdline()):
                found.append(child)
    return found


def workers():
    """The process ids of all that descends from this process's fork servers."""
    pids = set()
    for server in fork_servers():
        with contextlib.suppress(psutil.NoSuchProcess):
            pids.update(child.pid for child in server.children(recursive=True))
    return pids


def descriptors():
    """What this process has open, by the kernel's name for it."""
    names = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            names.add(os.readlink(f"/proc/self/fd/{fd}"))
    return names


def shared_memory():
    """The inodes of gpupool's shared memory that this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:gpupool" in line}
