"""A byte that foreign code can send with no help from Python.

A GPU's driver will call a C function of one pointer. `fflush` is one, and the byte waits in its buffer.
"""

import ctypes

from gpupool._os import platform
from gpupool._os.ipc import Connection


class Letter:
    def __init__(self, libc: ctypes.CDLL, file: ctypes.c_void_p) -> None:
        self._libc = libc
        self.function, self.argument = ctypes.cast(libc.fflush, ctypes.c_void_p), file

    def write(self) -> None:
        self._libc.fputc(0, self.argument)

    def send(self) -> None:
        self._libc.fflush(self.argument)


def letter_for(stream: Connection) -> Letter | None:
    """Only glibc can hide a file from a task's `fflush(NULL)`, which would send the byte early."""
    libc = platform.c_library()
    if platform.PORTABLE or not hasattr(libc, "_IO_un_link"):
        return None
    libc.fdopen.restype = ctypes.c_void_p
    if not (file := ctypes.c_void_p(libc.fdopen(stream.fileno(), b"w"))):
        return None
    libc._IO_un_link(file)
    return Letter(libc, file)
