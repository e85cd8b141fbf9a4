"""A page that a worker and the caller both see, so that neither has to ask the other.

It stays readable when the worker is stuck or dead. The worker's stack dumps follow it in the same file.
"""

import ctypes
import os
import signal

from gpupool._common.memory import PAGE, Segment

# Makes the worker dump its stack, even from C code that holds the GIL.
DUMP_SIGNAL = signal.SIGUSR2


class Board(ctypes.Structure):
    _fields_ = (
        ("started", ctypes.c_int64),
        ("since", ctypes.c_double),
        ("stop", ctypes.c_int64),
        ("busy_since", ctypes.c_double),
        ("batches", ctypes.c_int64),
    )
    # By the worker: the last ticket that it started, and when that task's clock began.
    started: int
    since: float
    # By the caller: tasks up to this ticket are to stop.
    stop: int
    # By the worker: when its running task began or else 0, and a count that is odd while it runs a batch.
    busy_since: float
    batches: int
    segment: Segment

    @classmethod
    def open(cls, fd: int | None = None) -> "Board":
        segment = Segment.create(PAGE) if fd is None else Segment(PAGE, fd)
        os.lseek(segment.fd, PAGE, os.SEEK_SET)
        return cls._over(segment)

    @classmethod
    def watch(cls, fd: int) -> "Board":
        """For a third process, which only reads the page."""
        segment = Segment(PAGE, fd)
        segment.close_descriptor()
        return cls._over(segment)

    @classmethod
    def _over(cls, segment: Segment) -> "Board":
        board = cls.from_address(segment.address)
        board.segment = segment
        return board

    def take_dumps(self) -> str:
        """What the worker has dumped since the last call. Both processes share one file position."""
        fd = self.segment.fd
        text = os.pread(fd, os.lseek(fd, 0, os.SEEK_CUR) - PAGE, PAGE)
        os.lseek(fd, PAGE, os.SEEK_SET)
        return text.decode(errors="replace")
