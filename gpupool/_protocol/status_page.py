"""A page that a worker and the caller both see, so that neither has to ask the other.

It stays readable when the worker is stuck or dead.
"""

import ctypes

from gpupool._os.memory import PAGE, Segment


class StatusPage(ctypes.Structure):
    _fields_ = (
        ("started", ctypes.c_int64),
        ("since", ctypes.c_double),
        ("stop", ctypes.c_int64),
        ("busy_since", ctypes.c_double),
        ("batches", ctypes.c_int64),
        ("landed", ctypes.c_uint32),
    )
    # By the worker: the last ticket that it started, and when that task's clock began.
    started: int
    since: float
    # By the caller: tasks up to this ticket are to stop.
    stop: int
    # By the worker: when its running task began or else 0, and a count that is odd while it runs a batch.
    busy_since: float
    batches: int
    # By the worker's GPU, where the landing pipe is written by a thread that a task can hold up: how many results.
    landed: int
    segment: Segment

    @classmethod
    def open(cls, fd: int | None = None) -> "StatusPage":
        segment = Segment.create(PAGE) if fd is None else Segment(PAGE, fd)
        status_page = cls.from_address(segment.address)
        status_page.segment = segment
        return status_page


LANDED_AT: int = vars(StatusPage)["landed"].offset
