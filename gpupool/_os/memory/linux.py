"""Shared memory on Linux: memfds, which have no name and no quota."""

import ctypes
import fcntl
import functools
import io
import mmap
import os
import sys
from collections.abc import Callable

from gpupool._os.memory.cgroups import cores, sizes
from gpupool._os.memory.posix import close, libc, map_file, map_memory, reading_anywhere, unmap

if sys.platform != "linux":
    raise ImportError("this module is for Linux")

__all__ = ["close", "cores", "map_file", "map_memory", "reading_anywhere", "sizes", "unmap"]

# Builds of Python for old systems, such as conda's, lack these names and `os.memfd_create`.
_MADV_REMOVE = 9
_MADV_HUGEPAGE = 14
_MADV_POPULATE_WRITE = 23
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK = 2


def _memfd(label: str) -> int:
    fd: int = libc.memfd_create(label.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def nameless_file(label: str) -> io.FileIO:
    return io.FileIO(_memfd(label), "r+")


def create(size: int) -> int:
    """The descriptor of `size` bytes of new shared memory, which no process can shrink under another's mapping."""
    fd = _memfd("gpupool")
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)
    except OSError:
        os.close(fd)
        raise
    return fd


def populate(address: int, nbytes: int) -> None:
    libc.madvise(address, nbytes, _MADV_POPULATE_WRITE)  # an old kernel refuses


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For private memory that has yet to be written."""
    libc.madvise(address - address % mmap.PAGESIZE, nbytes, _MADV_HUGEPAGE)


def discarding(address: int, nbytes: int) -> Callable[[], object]:
    """A built-in that gives these pages back."""
    return functools.partial(libc.madvise, address, nbytes, _MADV_REMOVE)


def private_memory() -> int:
    """The bytes that this process has in memory, other than files and shared memory. 0 if unknown."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            _, resident, shared, *_ = file.read().split()
    except OSError:  # a task has used up the descriptors
        return 0
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def is_mapped_at(path: str, address: int) -> bool:
    """Whether the file that is mapped at `address` is still the one at `path`: neither deleted nor replaced."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            extent, *fields = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(bound, 16) for bound in extent.split("-"))
            if start <= address < end:
                return fields[4:] == [path]
    return False
