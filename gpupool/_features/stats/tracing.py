"""`with ex.trace(path):` collects a timeline from the caller and the workers, in Chrome's trace format."""

import contextlib
import functools
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from gpupool._pool.pool import Pool
from gpupool._pool.supervisor import Hooks, Supervisor
from gpupool._pool.trace_buffer import Span
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.messages import CPU_STAGES, LANES, Trace, Traced
from gpupool._protocol.wire_format import Message

_SECONDS_FOR_LAST_COPIES = 2.0
# Perfetto takes process 0 for the kernel's idle task, and a thread's number for unique in the whole trace.
_CALLER_PID = 1
_FIRST_WORKER_PID = 2
_FIRST_WORKER_TID = 1 << 30
_MOST_TRACKS = 4096


class _WorkerSpans(Hooks):
    """Has the workers report their spans, and collects those. Its methods run on the supervisor's thread."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.by_rank: list[list[Span]] = [[] for _ in supervisor.scheduler.slots]
        self._is_on = True
        # Once it is off: the ranks that may still have a copy to report, and whether none is left.
        self._unfinished: set[int] = set()
        self.complete = threading.Event()

    def on_worker_start(self, worker: WorkerHandle) -> None:
        if self._is_on:
            worker.channel.put(Trace(True))

    def on_message(self, worker: WorkerHandle, message: Message) -> None:
        if not isinstance(message, Traced):
            return
        task = worker.tasks.get(message.ticket)
        function = task.name if task else "task"
        for track, start, end in message.spans:
            if track < len(LANES):
                name = function if LANES[track] == "compute" else LANES[track]
            else:
                cpu_rank, stage = divmod(track - len(LANES), len(CPU_STAGES))
                track, name = len(LANES) + cpu_rank, CPU_STAGES[stage]
            self.by_rank[worker.rank].append(Span(track, name, start, end))
        if message.is_last and not self._is_on:
            self._wait_for(self._unfinished - {worker.rank})

    def switch_off(self) -> None:
        self._is_on = False
        self._supervisor.broadcast(Trace(False))
        # A worker that is busy or starting would keep us waiting, and has reported all that it has finished.
        workers = self._supervisor.workers.values()
        self._wait_for({worker.rank for worker in workers if not worker.tasks and worker.process.status_page.started})

    def _wait_for(self, ranks: set[int]) -> None:
        self._unfinished = ranks
        if not ranks:
            self.complete.set()


class _Timeline:
    """The events of a trace file, with times from its making."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self.events: list[dict[str, Any]] = []

    def add_caller(self, spans: list[Span]) -> None:
        self._label("process", _CALLER_PID, 0, f"caller (process {os.getpid()})")
        for thread in sorted({span.track for span in spans} or {threading.get_native_id()}):
            self._label("thread", _CALLER_PID, thread, "caller")
        for span in spans:
            self._bar(_CALLER_PID, span.track, span)

    def add_worker(self, rank: int, device: str, spans: list[Span]) -> None:
        pid = _FIRST_WORKER_PID + rank
        first_tid = _FIRST_WORKER_TID + _MOST_TRACKS * rank
        self._label("process", pid, 0, f"worker {rank} on {device}")
        for track, name in enumerate(LANES):
            self._label("thread", pid, first_tid + track, name)
        for track in sorted({span.track for span in spans if span.track >= len(LANES)}):
            self._label("thread", pid, first_tid + track, f"CPU worker {track - len(LANES)}")
        for span in spans:
            self._bar(pid, first_tid + span.track, span)

    def _label(self, kind: str, pid: int, tid: int, name: str) -> None:
        self.events.append({"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}})

    def _bar(self, pid: int, tid: int, span: Span) -> None:
        start = max(span.start, self._began)
        times = {"ts": round((start - self._began) * 1e6, 1), "dur": round(max(0.0, span.end - start) * 1e6, 1)}
        self.events.append({"ph": "X", "pid": pid, "tid": tid, "name": span.name, **times})


@contextlib.contextmanager
def trace(pool: Pool, path: str | os.PathLike[str]) -> Iterator[None]:
    pool.check_open()
    supervisor = pool.supervisor
    own = pool.trace_buffer
    if own.is_on:
        raise RuntimeError("this pool is being traced already")
    timeline = _Timeline()
    workers = _WorkerSpans(supervisor)
    own.spans = []
    own.is_on = True
    try:
        with open(path, "w", encoding="utf-8") as file:  # now, so that a bad path does not cost the run
            supervisor.mailbox.post(functools.partial(supervisor.add_hooks, workers))
            try:
                yield
            finally:
                if supervisor.mailbox.post(workers.switch_off):
                    workers.complete.wait(_SECONDS_FOR_LAST_COPIES)
                # From copies, since other threads may still be adding.
                timeline.add_caller(own.spans.copy())
                for slot, spans in zip(supervisor.scheduler.slots, workers.by_rank, strict=True):
                    timeline.add_worker(slot.rank, slot.device, spans.copy())
                json.dump({"traceEvents": timeline.events, "displayTimeUnit": "ms"}, file)
    finally:
        supervisor.mailbox.post(functools.partial(supervisor.remove_hooks, workers))
        own.spans = []
        own.is_on = False
