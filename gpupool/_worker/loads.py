"""Stopping a task's clock while a `per_worker` loader runs."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator

from gpupool._os import forks
from gpupool._protocol.status_page import StatusPage

# A load may include a long download, but one that hangs must still time out.
_LONGEST_LOAD = 3600.0


@dataclasses.dataclass
class _Pause:
    began: float
    # What it wrote as `StatusPage.since`. Any other value there means that the clock now times something else.
    since: float
    loads: int = 0


class LoadClock:
    """Loads may nest, overlap on several threads, and outlast their task. The clock stands while any of them runs."""

    def __init__(self, status_page: StatusPage) -> None:
        self._status_page = status_page
        self._pid = forks.pid
        self._lock = threading.RLock()
        self._pause: _Pause | None = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if forks.pid != self._pid:  # a fork shares the page, and may be killed before it has restarted the clock
            yield
            return
        page = self._status_page
        with self._lock:
            now = time.perf_counter()
            if self._pause is None or page.since != self._pause.since:
                page.since += _LONGEST_LOAD
                self._pause = _Pause(now, page.since)
            pause = self._pause
            pause.loads += 1
        try:
            yield
        finally:
            with self._lock:
                seconds = time.perf_counter() - pause.began
                pause.loads -= 1
                if not pause.loads and page.since == pause.since:
                    page.since += seconds - _LONGEST_LOAD
