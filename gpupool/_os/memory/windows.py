"""Shared memory on Windows: named mappings of the paging file.

A peer is given a handle, not the name, which would mean nothing once a worker had sent its result and ended.
"""

import contextlib
import ctypes
import io
import msvcrt
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import cast

from gpupool._os import win32
from gpupool._os.win32 import kernel

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

_PAGE_READWRITE = 0x04
_PAGE_WRITECOPY = 0x08
_FILE_MAP_COPY = 0x01
_FILE_MAP_WRITE = 0x02

close = kernel.CloseHandle


def nameless_file(label: str) -> io.FileIO:
    """It has a name, but Windows deletes it with its last handle."""
    return cast(io.FileIO, tempfile.TemporaryFile(buffering=0, prefix=f"gpupool-{label}-"))


@contextlib.contextmanager
def reading_anywhere(file: io.FileIO) -> Iterator[Callable[[int, int], bytes]]:
    """Every read moves a position here, so it opens the file again, for one of its own."""
    with io.FileIO(os.open(file.name, os.O_RDONLY | os.O_BINARY | os.O_TEMPORARY)) as again:

        def read(size: int, offset: int) -> bytes:
            again.seek(offset)
            return again.read(size)

        yield read


def create(size: int) -> int:
    name = f"Local\\gpupool-{os.getpid()}-{secrets.token_hex(16)}"
    high, low = divmod(size, 1 << 32)
    handle = kernel.CreateFileMappingW(win32.INVALID_HANDLE, None, _PAGE_READWRITE, high, low, name)
    if not handle:
        raise MemoryError(f"cannot make {size:,} bytes of shared memory: {win32.last_error()}")
    return cast(int, handle)


def map_memory(fd: int, size: int, offset: int, private: bool) -> int:
    access = _FILE_MAP_COPY if private else _FILE_MAP_WRITE
    high, low = divmod(offset, 1 << 32)
    return win32.check(kernel.MapViewOfFile(fd, access, high, low, size))


def map_file(fd: int, size: int, offset: int) -> int:
    mapping = win32.Handle(kernel.CreateFileMappingW(msvcrt.get_osfhandle(fd), None, _PAGE_WRITECOPY, 0, 0, None))
    try:
        return map_memory(mapping.value, size, offset, private=True)
    finally:
        mapping.close()


def unmap(address: int, size: int) -> None:
    kernel.UnmapViewOfFile(address)


def populate(address: int, nbytes: int) -> None:
    """Windows has set the pages aside already."""


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """They take a privilege that few users have."""


def discarding(address: int, nbytes: int) -> Callable[[], object]:
    """A mapping cannot give back part of its memory: the pages go with its last view."""
    return tuple  # a built-in that does nothing


def private_memory() -> int:
    """Unknown."""
    return 0


def is_mapped_at(path: str, address: int) -> bool:
    """Windows lets nobody delete or replace a file that Python has mapped."""
    return True


def sizes() -> Iterator[tuple[int, int]]:
    """A mapping counts in full against the limit on memory and paging file together."""
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own size
    win32.check(kernel.GlobalMemoryStatusEx(status))
    _, total, free, _, free_to_commit, *_ = status
    yield total, min(free, free_to_commit)


def cores() -> int:
    return os.cpu_count() or 1
