"""Shared memory on any POSIX system: files that have been unlinked.

Not `shm_open`, because macOS cannot map its objects copy-on-write.
"""

import io
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator

from gpupool._os.memory.posix import close, map_file, map_memory, reading_anywhere, unmap

if sys.platform == "win32":
    raise ImportError("this module is for POSIX systems")

__all__ = ["close", "map_file", "map_memory", "reading_anywhere", "unmap"]


def _folder() -> str:
    """In memory if there is such a folder: a GPU's driver will not pin the pages of a file on disk."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()


def nameless_file(label: str) -> io.FileIO:
    return tempfile.TemporaryFile(buffering=0, prefix=f"{label}-", dir=_folder())


def create(size: int) -> int:
    with nameless_file("gpupool") as file:
        file.truncate(size)
        return os.dup(file.fileno())


def populate(address: int, nbytes: int) -> None:
    """There is no portable way."""


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """There is no portable way."""


def discarding(address: int, nbytes: int) -> Callable[[], object]:
    """There is no portable way: the pages go with the last mapping."""
    return tuple  # a built-in that does nothing


def private_memory() -> int:
    """Unknown."""
    return 0


def is_mapped_at(path: str, address: int) -> bool:
    """The file may have been replaced, and nothing would tell us."""
    return False


def sizes() -> Iterator[tuple[int, int]]:
    """Files can be paged out, so what ends first is the room in their folder."""
    total = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    yield total, min(total, shutil.disk_usage(_folder()).free)


def cores() -> int:
    return os.cpu_count() or 1
