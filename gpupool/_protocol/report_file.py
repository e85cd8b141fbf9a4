"""The file through which a worker's reports reach its caller.

Unlike the channel it is never full, so a task never waits for it. And like the status page, it can still be read when
the worker has died. The page counts the bytes that have been written and read, and once those are equal the worker
starts again at the top of the file.
"""

import collections
import contextlib
import io
import struct

from gpupool._os.memory import system
from gpupool._protocol.messages import Reported
from gpupool._protocol.status_page import StatusPage

# Before each report: its task's ticket, and its length.
_HEADER = struct.Struct("qq")


class ReportWriter:
    """The worker's end. One thread at a time may use it."""

    def __init__(self, fd: int, status_page: StatusPage) -> None:
        self._file = io.FileIO(fd, "w", closefd=False)
        self._page = status_page
        self._waiting: collections.deque[bytes] = collections.deque()
        self._is_writing = False

    def add(self, ticket: int, data: bytes) -> None:
        self._waiting.append(_HEADER.pack(ticket, len(data)) + data)
        if self._is_writing:  # a signal handler has reported, in the middle of the loop below
            return
        self._is_writing = True
        try:
            while self._waiting:
                self._write(self._waiting.popleft())
        finally:
            self._is_writing = False

    def _write(self, record: bytes) -> None:
        page = self._page
        if page.reports_read == page.reports_written:
            page.reports_top = page.reports_written
        self._file.seek(page.reports_written - page.reports_top)
        left = memoryview(record)
        while left:
            left = left[self._file.write(left) :]
        page.reports_written += len(record)


class ReportReader:
    """The caller's end. It owns the file."""

    def __init__(self, status_page: StatusPage) -> None:
        self._page = status_page
        with contextlib.ExitStack() as stack:
            self.file = stack.enter_context(system.nameless_file("reports"))
            self._read_at = stack.enter_context(system.reading_anywhere(self.file))
            self._resources = stack.pop_all()

    def take(self) -> list[Reported]:
        """Those that have been written since the last call."""
        page = self._page
        unread = page.reports_written - page.reports_read
        data = bytearray()
        while len(data) < unread:
            piece = self._read_at(unread - len(data), page.reports_read - page.reports_top + len(data))
            if not piece:  # a task has closed descriptors that were not its own, and written elsewhere
                data.clear()
                break
            data += piece
        page.reports_read += unread
        reports = []
        position = 0
        while position < len(data):
            ticket, length = _HEADER.unpack_from(data, position)
            position += _HEADER.size + length
            reports.append(Reported(ticket, bytes(data[position - length : position])))
        return reports

    def close(self) -> None:
        self._resources.close()
