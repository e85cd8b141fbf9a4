"""`report` in a worker: pickling the values, and telling the caller that they are in the file."""

import contextlib
import pickle
import threading
from typing import Any

from gpupool._features import reports
from gpupool._os import forks
from gpupool._protocol.messages import NewReports, Run
from gpupool._protocol.report_file import ReportWriter
from gpupool._serialize.sealed import seal
from gpupool._worker.loop import Worker


class _Reporter:
    """Sends reports as the running task's. Any thread may use it."""

    def __init__(self, worker: Worker, writer: ReportWriter) -> None:
        self._worker = worker
        self._writer = writer
        self._pid = forks.pid
        self._lock = threading.RLock()
        # How many `NewReports` have been sent. Only one is ever unread, so they cannot fill the channel.
        self._notices = 0

    def send(self, values: dict[str, Any]) -> None:
        worker = self._worker
        run = worker.runner.current
        if run is None or forks.pid != self._pid or not self._has_future(run):
            return
        data = pickle.dumps(tuple(seal(values, "the report")), pickle.HIGHEST_PROTOCOL)
        with worker.interrupts.held_off(), self._lock:
            self._writer.add(run.ticket, data)
            if worker.interrupts.status_page.report_notices == self._notices:
                self._notices += 1
                worker.outbox.put(NewReports())
            with contextlib.suppress(OSError):  # the loop will find that the caller has gone
                worker.outbox.flush_without_waiting()

    def _has_future(self, run: Run) -> bool:
        """Not if it is the initializer, a batch, a feature's or a map's. The caller drops those of a `run_all`."""
        is_of_a_map = run.function is not None and self._worker.definitions.received(run.function).is_shared_by_tasks
        return bool(run.ticket) and run.action is None and not is_of_a_map


def install(worker: Worker, file: int) -> None:
    """`file` is `WorkerFds.reports`."""
    reports.send = _Reporter(worker, ReportWriter(file, worker.interrupts.status_page)).send
