"""Mappings on Linux and other POSIX systems."""

import contextlib
import ctypes
import functools
import io
import mmap
import os
import sys
from collections.abc import Callable, Iterator

from gpupool._os import platform

if sys.platform == "win32":
    raise ImportError("this module is for POSIX systems")

_MAP_FAILED = ctypes.c_void_p(-1).value
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0

# Python's own mmap keeps a duplicate of the descriptor for as long as the mapping lives.
libc = platform.c_library()
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

unmap = libc.munmap
close = os.close


@contextlib.contextmanager
def reading_anywhere(file: io.FileIO) -> Iterator[Callable[[int, int], bytes]]:
    """Gives a `read(size, offset)` that leaves the file's position alone, which another process shares."""
    yield functools.partial(os.pread, file.fileno())


def map_memory(fd: int, size: int, offset: int, private: bool) -> int:
    """Returns the new mapping's address. A `private` one is copy-on-write."""
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED
    address: int = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def map_file(fd: int, size: int, offset: int) -> int:
    return map_memory(fd, size, offset, private=True)
