"""A read-only `numpy.memmap` travels as its file."""

import mmap
import os
from typing import Any

import numpy as np

from gpupool._errors import TransferError
from gpupool._os.finalizers import WeakTable
from gpupool._os.memory import Mapping, system
from gpupool._protocol.payloads import InFile
from gpupool._shm.lending import Bytes, bytes_at

# For each mapping, the path and identity of its file, which is None if that has been deleted or replaced.
_files: WeakTable[mmap.mmap, tuple[str, tuple[int, int] | None]] = WeakTable()


def _identity(file: str | int) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def find(array: Any, address: int, nbytes: int) -> InFile | None:
    """Where in a file `array` has the bytes at `address`, if it maps one."""
    while array is not None and not isinstance(getattr(array, "base", None), mmap.mmap):
        array = getattr(array, "base", None)
    if not isinstance(array, np.memmap) or array.mode != "r" or array.filename is None:
        return None
    mapping: Any = array.base
    start = array.__array_interface__["data"][0]
    if (file := _files.get(mapping)) is None:
        path = os.path.realpath(array.filename)
        identity = _identity(path)
        file = _files.setdefault(mapping, (path, identity if system.is_mapped_at(path, start) else None))
    path, identity = file
    if identity is None or _identity(path) != identity:
        return None
    return InFile(nbytes, False, path, identity, array.offset + address - start)


def open_buffer(buffer: InFile) -> Bytes:
    """Copy-on-write, so that the array is writable and the file is safe."""
    nbytes, _, path, identity, offset = buffer
    gone = f"{path}, the file of a numpy.memmap or an open file, has been deleted, replaced or cut short since the call"
    if _identity(path) != identity:
        raise TransferError(gone)
    with open(path, "rb", buffering=0) as file:
        if _identity(file.fileno()) != identity or os.fstat(file.fileno()).st_size < offset + nbytes:
            raise TransferError(gone)
        skip = offset % mmap.ALLOCATIONGRANULARITY
        mapping = Mapping.of_file(file.fileno(), skip + nbytes, offset - skip)
    return bytes_at(mapping.address + skip, nbytes, mapping)
