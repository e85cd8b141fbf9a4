"""A task's last steps in the caller: waiting for its output to be shown, being unpickled, and reaching its receiver.

    outcomes --> behind its output? --> needs unpickling? --> ResultReceiver.settle
                  (the rank's errand)    (an errand for each rank and function)

A task that printed nothing and returned only data takes neither step, and never leaves the supervisor's thread.
"""

import collections
import functools
import time
from collections.abc import Callable

from gpupool._pool.errands.threads import Errands
from gpupool._pool.reporting.output_queue import OutputQueue
from gpupool._pool.results import Loader, is_quick
from gpupool._pool.task import AnyThreadReceiver, ResultReceiver, Results, Task
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.messages import Outcome
from gpupool._scheduler.lifecycle import NEVER
from gpupool._serialize.layout import LARGE

# Seconds that a time-out, a crash or an interrupt waits for its task's output, and any task for a warning of ours.
_PATIENCE = 0.5


class Delivery:
    """Brings each task's end to its receiver. It belongs to the supervisor's thread."""

    def __init__(self, errands: Errands, wake: Callable[[], None]) -> None:
        self._errands = errands
        self._wake = wake
        self._ready: collections.deque[tuple[Task, Results]] = collections.deque()
        # The tasks that wait for output, each with its next step. Some will not wait for ever.
        self._held: dict[Task, Callable[[], None]] = {}
        self._deadlines: dict[Task, float] = {}
        self.deadline = NEVER
        # The pool's own warnings come before the results that they explain.
        self.warnings = OutputQueue(errands, hold=lambda is_full: None)
        self._last_warning = 0
        self._warning_deadline = 0.0

    def warn(self, show: Callable[[], None]) -> None:
        if self._last_warning <= self.warnings.shown:
            self._warning_deadline = time.perf_counter() + _PATIENCE
        self._last_warning = self.warnings.add(show, 0)

    def deliver(self, worker: WorkerHandle, task: Task, outcomes: list[Outcome]) -> None:
        """The task is over as far as the pool goes, though its receiver may hear later."""
        if task.is_over:
            worker.reader.discard(outcomes)
            return
        must_wait = task.output or self._last_warning > self.warnings.shown
        if must_wait or not (results := worker.reader.quick_results(task, outcomes)):
            self._deliver_in_steps(worker, task, outcomes)
        elif isinstance(task.receiver, AnyThreadReceiver) and (worker.tasks or self._ready):
            task.begin_return()
            self._ready.append((task, results))
        else:
            task.end(results)

    def settle_ready(self) -> None:
        """Give the user's threads all the results that one turn of the supervisor's loop has read.

        Making a tensor gives up the GIL. A reader that was woken for each would trade it back and forth with us.
        """
        ready = self._ready
        while ready:
            task, results = ready.popleft()
            task.settle(results)

    def _deliver_in_steps(self, worker: WorkerHandle, task: Task, outcomes: list[Outcome]) -> None:
        task.begin_return()
        load = worker.reader.loader(task, outcomes)
        step: Callable[[], None]
        if is_quick(outcomes):
            step = functools.partial(_settle_now, task, load)
        else:
            step = functools.partial(self._send_to_load, worker.rank, task, load)
        if task.output is not None:
            nbytes = task.nbytes + sum(buffer.nbytes for payload, _ in outcomes for buffer in payload.buffers)
            self._hold(task, step, task.output, task.output_mark, NEVER, nbytes)
        elif self._last_warning > self.warnings.shown and time.perf_counter() < self._warning_deadline:
            self._hold(task, step, self.warnings, self._last_warning, self._warning_deadline)
        else:
            step()

    def deliver_failure(self, task: Task, results: Results) -> None:
        """For a task that has printed, and that the pool has failed. Its last words come first, if they can."""
        assert task.output is not None
        task.begin_return()
        step = functools.partial(task.settle, results)
        self._hold(task, step, task.output, task.output_mark, time.perf_counter() + _PATIENCE)

    # Waiting for output.

    def _hold(
        self, task: Task, step: Callable[[], None], output: OutputQueue, mark: int, deadline: float, nbytes: int = 0
    ) -> None:
        self._held[task] = step
        if deadline < NEVER:
            self._set_deadline(task, deadline)
        output.when_shown(mark, functools.partial(self._release, task), nbytes)

    def _set_deadline(self, task: Task, deadline: float) -> None:
        self._deadlines.setdefault(task, deadline)
        self.deadline = min(self.deadline, deadline)

    def _release(self, task: Task) -> None:
        self._deadlines.pop(task, None)
        if step := self._held.pop(task, None):
            step()

    def hurry(self, chosen: Callable[[ResultReceiver], bool]) -> None:
        """These have been interrupted, so their results no longer wait for a blocked stream."""
        self.settle_ready()
        deadline = time.perf_counter() + _PATIENCE
        for task in self._held:
            if chosen(task.receiver):
                self._set_deadline(task, deadline)

    def on_deadline(self, now: float) -> None:
        for task in [task for task, deadline in self._deadlines.items() if deadline <= now]:
            self._release(task)
        self.deadline = min(self._deadlines.values(), default=NEVER)

    # Unpickling.

    def _send_to_load(self, rank: int, task: Task, load: Loader) -> None:
        key = rank, id(task.estimate)  # each map has its own estimate, as has each function that is submitted
        self._errands.run(key, functools.partial(self._load, task, load))
        if task.nbytes >= LARGE:  # the memory of its arguments is given back only if the supervisor looks
            self._errands.run(key, self._wake)

    def _load(self, task: Task, load: Loader) -> None:
        """On an errand's thread."""
        receiver = task.receiver
        if isinstance(receiver, AnyThreadReceiver):
            receiver.has_objects = True
            task.settle(load())
        else:
            self._errands.come_back(task.settle, load())


def _settle_now(task: Task, load: Loader) -> None:
    task.settle(load())
