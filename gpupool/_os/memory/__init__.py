"""Segments: pieces of shared memory that end with their last mapping.

`system` is the module that makes and maps them here: `linux`, `windows` or `portable`. All have the same functions.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpupool._ids import new_id
from gpupool._os import platform
from gpupool._os.finalizers import on_death

if sys.platform == "win32":
    from gpupool._os.memory import windows as system
elif sys.platform == "linux" and (TYPE_CHECKING or not platform.PORTABLE):
    from gpupool._os.memory import linux as system
else:
    from gpupool._os.memory import portable as system

__all__ = ["system"]

PAGE = mmap.PAGESIZE

_memcmp = platform.c_library().memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def round_up(nbytes: int, unit: int = PAGE) -> int:
    return -(-nbytes // unit) * unit


def same_bytes(one: int, other: int, nbytes: int) -> bool:
    """Whether the memory at two addresses is equal."""
    return bool(_memcmp(one, other, nbytes) == 0)


class Mapping:
    """A range of this process's addresses, which is unmapped with the last reference. `make` maps it."""

    def __init__(self, size: int, make: Callable[[], int]) -> None:
        try:
            self.address = make()
        except OSError as error:
            raise MemoryError(f"cannot map {size:,} bytes of memory: {error.strerror}") from None
        self.size = size
        on_death(self, system.unmap, self.address, size)

    @staticmethod
    def of_file(fd: int, size: int, offset: int) -> "Mapping":
        """Map part of a file copy-on-write: writes stay in this process."""
        return Mapping(size, lambda: system.map_file(fd, size, offset))


class Segment(Mapping):
    """A mapping, and the descriptor through which other processes can map the same memory. It owns both."""

    def __init__(self, size: int, fd: int) -> None:
        self.id = new_id()
        self.fd = fd
        self.close_descriptor = on_death(self, system.close, fd)
        super().__init__(size, lambda: system.map_memory(fd, size, 0, private=False))
        # Whether `share` made it read-only or writable. Empty for any other segment.
        self.sharing = ""
        # Whether the workers that pin it divide its cost: see `_shm/common_pages.py`.
        self.is_common = False
        # Only in the process where `share` made it: the offset and size of each value's bytes in it.
        self.value_ranges: set[tuple[int, int]] = set()

    @classmethod
    def create(cls, size: int) -> "Segment":
        return cls(size, system.create(size))

    def private_view(self) -> Mapping:
        """Map the same memory again, copy-on-write: writes stay in this process."""
        return Mapping(self.size, lambda: system.map_memory(self.fd, self.size, 0, private=True))

    def populate(self, offset: int, nbytes: int) -> None:
        """Take the page faults in one call, where the system can."""
        system.populate(self.address + offset, nbytes)

    def discard(self, offset: int, nbytes: int) -> None:
        """Give pages back now, in every process that maps them, where the system can."""
        system.discarding(self.address + offset, nbytes)()
