"""Pointing descriptors 1 and 2 at a file, for Python, C code and child processes alike."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator

if sys.platform == "win32":
    import msvcrt

    from gpupool._os.win32 import kernel

    # For `os.open`: write bytes as they are.
    BINARY = os.O_BINARY
    _NO_BUFFER = 4
    _STD_HANDLES = {1: -11, 2: -12}

    def _c_stdout() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
        runtime = ctypes.CDLL("ucrtbase")
        stream_of = runtime["__acrt_iob_func"]
        stream_of.restype = ctypes.c_void_p
        return runtime, ctypes.c_void_p(stream_of(1))

    def _point(fd: int, at: int) -> None:
        """Child processes get the handle, which `dup2` sets only in a console program."""
        os.dup2(at, fd)
        kernel.SetStdHandle(ctypes.c_int32(_STD_HANDLES[fd]), ctypes.c_void_p(msvcrt.get_osfhandle(fd)))

else:
    BINARY = 0
    _NO_BUFFER = 2

    def _c_stdout() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
        runtime = ctypes.CDLL(None)
        return runtime, ctypes.c_void_p.in_dll(runtime, "__stdoutp" if sys.platform == "darwin" else "stdout")

    def _point(fd: int, at: int) -> None:
        os.dup2(at, fd)


@functools.cache
def _unbuffer_c_stdout() -> None:
    """What `printf` kept in its buffer would be lost in a crash, or be written to the next file."""
    runtime, stream = _c_stdout()
    runtime.fflush(stream)
    runtime.setvbuf(stream, None, _NO_BUFFER, ctypes.c_size_t(0))


def _flush_python() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it is None, full or closed
            stream.flush()  # type: ignore[union-attr]


@contextlib.contextmanager
def redirected_to(file: int) -> Iterator[None]:
    _unbuffer_c_stdout()
    _flush_python()
    with contextlib.ExitStack() as stack:
        for fd in (1, 2):
            before = os.dup(fd)
            stack.callback(os.close, before)
            stack.callback(_point, fd, before)
            _point(fd, file)
        stack.callback(_flush_python)
        yield
