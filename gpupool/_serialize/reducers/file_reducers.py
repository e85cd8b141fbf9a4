"""A file that is open for reading arrives as another real file, with the same content, name, encoding and position.

Each layer (text, decompression, buffer, raw file) pickles as the way to put it on the layer below. The raw file's
content is an array, so a large one takes the way of any memory map: by its path where the other process can open
that, and as bytes where it has been deleted or the other process is on another machine.
"""

import contextlib
import io
import os
import stat
import sys
import tempfile
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gpupool._errors import TransferError
from gpupool._internals import of_python
from gpupool._serialize.layout import Array
from gpupool._serialize.reducers.torch_reducers import Reduced

# A smaller file is read at once, so it may be rewritten or deleted while its task waits.
LARGE_FILE = 16 << 20

_INSTEAD = "Pass its path, and open it where it is used."


def _refuse(file: Any, reason: str, advice: str = _INSTEAD) -> NoReturn:
    name = getattr(file, "name", None) or getattr(file, "filename", None) or type(file).__name__
    raise TransferError(f"the file {name!r} {reason}. {advice}")


def _require_readable(file: Any, may_be_writable: bool = False) -> None:
    if file.closed:
        _refuse(file, "is closed")
    if not file.readable() or (file.writable() and not may_be_writable):
        _refuse(file, "is open for writing")
    if not file.seekable():
        _refuse(file, "is a pipe, a socket or a terminal", "Read it first, and pass the data.")


def _standard_stream(file: object) -> Any:
    """The reduction of `file`, if it is this process's output or a layer of that. Each process has its own."""
    for name in ("stdout", "stderr"):
        for stream in (getattr(sys, name), getattr(sys, f"__{name}__")):
            if file is stream:
                return getattr, (sys, name)
            if file is getattr(stream, "buffer", None):
                return getattr, (Reduced((getattr, (sys, name))), "buffer")
    return None


# The raw file.


def reduce_raw(file: io.FileIO) -> Any:
    _require_readable(file)
    return _reduce_content(file)


def _reduce_content(file: Any) -> Any:
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        _refuse(file, "is a device")
    position = file.tell()
    try:
        file.seek(0)
        content = np.memmap(file, mode="r") if status.st_size >= LARGE_FILE else np.frombuffer(file.read(), np.uint8)
    finally:
        file.seek(position)
    return _raw, (content, (status.st_dev, status.st_ino), file.name, position)


def _raw(content: Array, identity: tuple[int, int], name: Any, position: int) -> io.FileIO:
    owner = _original(content, identity) or _temporary_copy(content)
    # No task opened it, so none should be warned for leaving it open.
    file = io.FileIO(owner.fileno(), closefd=False)
    weakref.finalize(file, owner.close)
    file.name = name
    file.seek(position)
    return file


def _original(content: Array, identity: tuple[int, int]) -> io.FileIO | None:
    """The file that `content` maps, if it does, and the path still leads there."""
    path = getattr(content, "filename", None)
    if path is not None:
        with contextlib.suppress(OSError):
            file = io.FileIO(path)
            status = os.fstat(file.fileno())
            if (status.st_dev, status.st_ino) == identity:
                return file
            file.close()
    return None


def _temporary_copy(content: Array) -> Any:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content.data)
    file.flush()
    return file


# The layers above it.


def reduce_buffered(file: Any) -> Any:
    if standard := _standard_stream(file):
        return standard
    _require_readable(file)
    return _layer, (io.BufferedReader, file.raw, {}, file.tell())


def _layer(make: Callable[..., Any], below: Any, options: dict[str, Any], position: int) -> Any:
    below.seek(0)
    file = make(below, **options)
    file.seek(position)
    return file


def reduce_text(file: Any) -> Any:
    if standard := _standard_stream(file):
        return standard
    _require_readable(file, may_be_writable=True)
    try:
        position = file.tell()
    except OSError:
        advice = "Read its first lines with readline() instead, or pass its path."
        _refuse(file, "has been read by next() or a for loop, which hides its position", advice)
    options = {"encoding": file.encoding, "errors": file.errors, "newline": of_python.newline_of(file)}
    kind, below = type(file), file.buffer
    if type(below) is io.BufferedRandom:
        kind = _ReadOnlyText
        below = Reduced((io.BufferedReader, (Reduced(_reduce_content(below.raw)),)))
    return _layer, (kind, below, options, position), vars(file) or None


class _ReadOnlyText(io.TextIOWrapper):
    """What a text file arrives as that is open for both reading and writing, as a temporary file usually is."""

    def write(self, text: str) -> NoReturn:
        raise io.UnsupportedOperation(
            f"the file {self.name!r} was open for writing in another process, and this is a copy to read. {_INSTEAD}"
        )


def reduce_gzip(file: Any) -> Any:
    _require_readable(file)
    return _layer, (_gzip, file.fileobj, {"kind": type(file), "name": file.name}, file.tell())


def _gzip(below: Any, kind: type, name: str) -> Any:
    return kind(name, "rb", fileobj=below)


def reduce_compressed(file: Any) -> Any:
    _require_readable(file)
    below, options = of_python.compressed_source(file)
    return _layer, (type(file), below, options, file.tell())


def reduce_zip(archive: Any) -> Any:
    if archive.fp is None:
        _refuse(archive, "is closed")
    if archive.mode != "r":
        _refuse(archive, "is open for writing")
    encoding = getattr(archive, "metadata_encoding", None)
    return _zip, (type(archive), archive.fp, {"metadata_encoding": encoding} if encoding else {}), {"pwd": archive.pwd}


def _zip(kind: type, below: Any, options: dict[str, Any]) -> Any:
    return kind(below, **options)


REDUCERS: dict[type, Callable[[Any], Any]] = {
    io.FileIO: reduce_raw,
    **dict.fromkeys([io.BufferedReader, io.BufferedWriter, io.BufferedRandom], reduce_buffered),
    **dict.fromkeys([io.TextIOWrapper, _ReadOnlyText], reduce_text),
}
