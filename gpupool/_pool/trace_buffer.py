"""Collecting a timeline from the caller and the workers, and writing it in Chrome's trace format."""

import json
import os
import threading
import time
from typing import IO, Any

from gpupool._protocol.messages import LANES, Traced

_CALLER = 0


class TraceBuffer:
    """Every process reads the same monotonic clock."""

    def __init__(self) -> None:
        self.is_on = False
        # Ranks that may still have a copy to report, and whether none is left.
        self.unfinished: set[int] = set()
        self.complete = threading.Event()
        # Process, lane, name, start and end.
        self._spans: list[tuple[int, int, str, float, float]] = []
        self._began = 0.0

    def begin(self) -> None:
        if self.is_on:
            raise RuntimeError("this pool is being traced already")
        self._spans, self._began, self.is_on = [], time.perf_counter(), True
        self.complete.clear()

    def add_own(self, name: str, began: float) -> None:
        self._spans.append((_CALLER, threading.get_native_id(), name, began, time.perf_counter()))

    def add(self, rank: int, function: str, message: Traced) -> None:
        if self.is_on:
            for lane, start, end in message.spans:
                name = function if LANES[lane] == "compute" else LANES[lane]
                self._spans.append((rank + 1, lane + 1, name, start, end))
        if message.is_last:
            self.expect(self.unfinished - {rank})

    def expect(self, ranks: set[int]) -> None:
        self.unfinished = ranks
        if not ranks:
            self.complete.set()

    def write(self, file: IO[str], devices: list[str]) -> None:
        spans, self._spans, self.is_on = self._spans, [], False
        threads = {lane for process, lane, *_ in spans if process == _CALLER} or {threading.get_native_id()}
        events = [_label("process", _CALLER, 0, f"caller (process {os.getpid()})")]
        events += [_label("thread", _CALLER, thread, "caller") for thread in sorted(threads)]
        for rank, device in enumerate(devices):
            events.append(_label("process", rank + 1, 0, f"worker {rank} on {device}"))
            events += [_label("thread", rank + 1, lane + 1, name) for lane, name in enumerate(LANES)]
        for process, lane, name, start, end in spans:
            start = max(start, self._began)
            times = {"ts": round((start - self._began) * 1e6, 1), "dur": round(max(0.0, end - start) * 1e6, 1)}
            events.append({"ph": "X", **_lane(process, lane), "name": name, **times})
        json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)


def _lane(process: int, lane: int) -> dict[str, int]:
    """Perfetto takes 0 for the kernel's idle task, and a thread's number for unique in the whole trace."""
    return {"pid": process + 1, "tid": lane if process == _CALLER or not lane else (1 << 30) + 4 * process + lane}


def _label(kind: str, process: int, lane: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{kind}_name", **_lane(process, lane), "args": {"name": name}}
