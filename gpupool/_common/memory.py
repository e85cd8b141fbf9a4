"""Segments: pieces of shared memory that have no name and end with their last mapping."""

import ctypes
import fcntl
import itertools
import mmap
import os
import weakref

PAGE = mmap.PAGESIZE
# Builds of Python for old systems, such as conda's, lack these names and `os.memfd_create`.
_MADV_REMOVE, _MADV_POPULATE_WRITE = 9, 23
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2
_MAP_NORESERVE = 0x4000
_MAP_FAILED = ctypes.c_void_p(-1).value

# Python's own mmap keeps a duplicate of the descriptor for as long as the mapping lives.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]

# Numbers for all that one process tells another about, so that one message can withdraw any of it.
new_id = itertools.count(1).__next__


def round_up(nbytes: int, unit: int = PAGE) -> int:
    return -(-nbytes // unit) * unit


def same_bytes(one: int, other: int, nbytes: int) -> bool:
    return bool(_libc.memcmp(one, other, nbytes) == 0)


def nameless_file(label: str) -> int:
    fd: int = _libc.memfd_create(label.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def file_behind(address: int) -> str | None:
    """The present path of the file that is mapped at `address`."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            extent, *fields = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(bound, 16) for bound in extent.split("-"))
            if start <= address < end:
                return fields[4] if len(fields) > 4 else None
    return None


class Mapping:
    """Writes to a `private` one stay in this process."""

    def __init__(self, fd: int, size: int, offset: int = 0, private: bool = False) -> None:
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
        if address == _MAP_FAILED:
            raise MemoryError(f"cannot map {size:,} bytes of memory: {os.strerror(ctypes.get_errno())}")
        self.address: int = address
        self.size = size
        # Not at exit, where results and threads may still be using the memory.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


class Segment(Mapping):
    """A mapping, and the descriptor through which other processes can map the same memory. It owns both."""

    def __init__(self, size: int, fd: int) -> None:
        self.id, self.fd = new_id(), fd
        self.close_descriptor = weakref.finalize(self, os.close, fd)
        self.close_descriptor.atexit = False
        super().__init__(fd, size)
        # For one that `share` made: its kind, and in the process that made it, the range of each thing in it.
        self.sharing = ""
        self.wholes: set[tuple[int, int]] = set()

    @classmethod
    def create(cls, size: int) -> "Segment":
        fd = nameless_file("gpupool")
        try:
            os.ftruncate(fd, size)
            fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)
        except OSError:
            os.close(fd)
            raise
        return cls(size, fd)

    def populate(self, offset: int, nbytes: int) -> None:
        """Take the page faults in one call. An old kernel refuses, and takes them on first use."""
        _libc.madvise(self.address + offset, nbytes, _MADV_POPULATE_WRITE)

    def discard(self, offset: int, nbytes: int) -> None:
        """Give pages back to the system now, in every process that maps them."""
        _libc.madvise(self.address + offset, nbytes, _MADV_REMOVE)
