"""A page of shared memory that says what a worker is doing, so that its caller never has to ask.

It stays readable when the worker is stuck or dead.
"""

import ctypes

from gpupool._os.memory import PAGE, Segment


class StatusPage(ctypes.Structure):
    """Each field has one writer. Times are those of `time.perf_counter`."""

    _fields_ = (
        ("started", ctypes.c_int64),
        ("since", ctypes.c_double),
        ("first_computing", ctypes.c_int64),
        ("first_computing_count", ctypes.c_int64),
        ("stop", ctypes.c_int64),
        ("taken_back", ctypes.c_int64),
        ("busy_since", ctypes.c_double),
        ("batches", ctypes.c_int64),
        ("position", ctypes.c_int64),
        ("reports_written", ctypes.c_int64),
        ("reports_top", ctypes.c_int64),
        ("reports_read", ctypes.c_int64),
        ("report_notices", ctypes.c_int64),
        ("computed", ctypes.c_uint32),
        ("downloads", ctypes.c_uint32),
        ("holds_output", ctypes.c_bool),
    )
    # By the worker: the last ticket that it started, and when that task's running time began.
    started: int
    since: float
    # By the worker: the first ticket that it has reported early and whose kernels it has not seen end, or 0. Before
    # that it writes what `computed` will be once they have.
    first_computing: int
    first_computing_count: int
    # By the caller: tasks up to this ticket are to stop.
    stop: int
    # By the caller: tasks up to this ticket have been taken back, if they had not been claimed.
    taken_back: int
    # By the worker: when its running task began or else 0, and a count that is odd while it runs a batch.
    busy_since: float
    batches: int
    # By the worker, in a task that keeps count: which of its steps it is at, from 1. Otherwise 0.
    position: int
    # By the worker: the bytes of all its reports, and of those before the one that is now at the top of their file.
    reports_written: int
    reports_top: int
    # By the caller: the bytes that it has read there, and the `NewReports` that it has had.
    reports_read: int
    report_notices: int
    # By the worker's GPU, for tasks that were reported done ahead of it: how many have had their kernels end, and how
    # many their downloads. No thread of the worker takes part, so a later task that holds the GIL delays no result.
    computed: int
    downloads: int
    # By the caller: whether its streams are blocked, so that the worker's prints are to wait.
    holds_output: bool
    segment: Segment

    @classmethod
    def open(cls, fd: int | None = None) -> "StatusPage":
        """Map the page with that descriptor, or make a new one."""
        segment = Segment.create(PAGE) if fd is None else Segment(PAGE, fd)
        status_page = cls.from_address(segment.address)
        status_page.segment = segment
        return status_page


COMPUTED_OFFSET: int = vars(StatusPage)["computed"].offset
DOWNLOADS_OFFSET: int = vars(StatusPage)["downloads"].offset
