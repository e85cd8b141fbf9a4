"""A pool as the caller's threads see it: starting it, handing it work, and ending it."""

import functools
import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gpupool import _ipython as ipython
from gpupool._checkpoint.job import Initializer
from gpupool._code import per_worker
from gpupool._code.caller.encoder import Encoder
from gpupool._internals import of_python
from gpupool._launch.backend import Backend
from gpupool._options import Options, TaskOptions
from gpupool._os import ctrl_c, forks, machine, platform
from gpupool._pool.dispatcher import everything
from gpupool._pool.future import TaskFuture
from gpupool._pool.reporting import task_logs
from gpupool._pool.supervisor import Supervisor, WorkerSettings
from gpupool._pool.task import INTERRUPT_GRACE, ResultReceiver, Task, TaskSource, task_with
from gpupool._pool.trace_buffer import TraceBuffer
from gpupool._protocol.messages import Clear
from gpupool._warnings import warn

# Seconds that an interrupted task gets where its worker is to end anyway.
_CLOSING_GRACE = 0.5
# The bytes of Python's objects for a queued task, and for each of its items beside the data.
TASK_BYTES = 260
ITEM_BYTES = 180

# Holds some work as its one member, until that has been taken.
_Offer = list[Sequence[Task | TaskSource]]


def _pop(offer: _Offer) -> Sequence[Task | TaskSource]:
    try:
        return offer.pop()
    except IndexError:
        return ()


class Pool:
    """What the executor and the features hand their work to. Any thread may call it; it posts to the supervisor."""

    def __init__(self, options: Options, make_backend: Callable[[], Backend], executor: object) -> None:
        if _exiting:
            raise RuntimeError("cannot start a pool after interpreter shutdown")
        self.backend = make_backend()
        self.backend.setups = [setup._replace(preload=options.preload) for setup in self.backend.setups]
        self.retries = options.retries
        self.task_timeout = options.task_timeout
        self.encoder = Encoder(options.to_device, self.backend)
        initializer = None
        if options.initializer is not None:
            try:
                origin = self.encoder.origin(options.initializer)
                initializer = self.encoder.initializer(origin, options.initializer, options.initargs)
            except BaseException:
                self.backend.close()
                raise
        self.initializer = Initializer(options.initializer, options.initargs)
        self.trace_buffer = TraceBuffer()
        settings = WorkerSettings(
            initializer, options.max_tasks_per_child, options.task_timeout, options.idle_timeout, self.trace_buffer
        )
        self.closed = False
        self._queued_bytes = 0
        self._bytes_worth_a_warning = machine.total_memory() / 4
        self.supervisor = Supervisor(settings, self.backend, self.encoder)
        self._dispatcher = self.supervisor.dispatcher
        self._mailbox = self.supervisor.mailbox
        self.executor = weakref.ref(executor)
        # The notebook cell that made it.
        self.cell = ipython.cell
        ipython.hook()
        ctrl_c.survive_finalizers()
        _live.add(self)
        self.supervisor.callbacks.at_end = functools.partial(_live.discard, self)

    def check_owner(self) -> None:
        if self.supervisor.pid != forks.pid:
            self.supervisor.refuse_fork()

    def check_open(self) -> None:
        self.check_owner()
        if self._dispatcher.broken:
            raise self._dispatcher.broken_error()
        if self.closed:
            what = "interpreter shutdown" if _exiting else "shutdown"
            raise RuntimeError(f"cannot schedule new futures after {what}")

    def make_log_dir(self, options: TaskOptions | None) -> None:
        if options is not None and options.log_dir is not None:
            task_logs.make_folder(options.log_dir)
            self.backend.mark_folder(options.log_dir)

    def submit(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], options: TaskOptions | None
    ) -> TaskFuture[Any]:
        self.check_open()
        future: TaskFuture[Any] = TaskFuture(self.supervisor)
        began = self.trace_buffer.is_on and time.perf_counter()
        origin = self.encoder.origin(function)
        try:
            call, item, warn = self.encoder.submission(origin, function, args, kwargs)
        except Exception as error:
            future.fail((options and options.name) or origin.name, error)
        else:
            warn()
            if began:
                self.trace_buffer.add_own("copy arguments", began)
            if options is None:
                task = future.task = Task(call, [item], future, self.retries)
            else:
                self.make_log_dir(options)
                task = future.task = task_with(options, call, [item], future)
            self.post(task)
        return future

    def post(self, work: Task | TaskSource) -> None:
        if isinstance(work, Task) and work.rank is None:
            nbytes = TASK_BYTES
            for item in work.items:
                nbytes += ITEM_BYTES + item.nbytes
            work.queued_bytes = nbytes
            self._count_queued(nbytes)
        self._offer([(work,)])

    def post_all(self, tasks: list[Task]) -> None:
        """With no other thread's in between, so that every worker runs two threads' groups in one order."""
        self._offer([tasks])

    def _offer(self, offer: _Offer) -> None:
        """Work that crosses with the closing of the pool is either run or refused: whoever pops it decides.

        A lock would say the same, but a finalizer may get here while its thread holds any other.
        """
        if self.closed:
            self.check_open()
        is_posted = self._mailbox.post(functools.partial(self._accept, offer))
        if (self.closed or not is_posted) and (refused := _pop(offer)):
            if self.closed:
                self.check_open()
            for work in refused:
                work.fail(self._dispatcher.broken_error())

    def _accept(self, offer: _Offer) -> None:
        """On the supervisor's thread."""
        if not self._dispatcher.closing:
            for work in _pop(offer):
                self._dispatcher.enqueue(work)

    def _count_queued(self, nbytes: int) -> None:
        self._queued_bytes += nbytes
        if (queued := self._queued_bytes - self._dispatcher.dequeued_bytes) > self._bytes_worth_a_warning:
            self.warn_of_memory(
                f"copies of queued arguments take {machine.size_in_words(queued)}, over a quarter of this "
                "machine's memory. Give map a buffersize, or share data that many tasks use."
            )

    def warn_of_memory(self, text: str) -> None:
        """About work that piles up. A pool gives one such warning."""
        if self._bytes_worth_a_warning != float("inf"):
            self._bytes_worth_a_warning = float("inf")
            warn(text)

    def cancel(
        self, chosen: Callable[[ResultReceiver], bool], grace: float | None, timeout: float | None = None
    ) -> None:
        """See `Dispatcher.cancel`. It waits for that to be done, for at most `timeout`."""
        if grace is not None:
            for listener in interrupt_listeners:
                listener(self, chosen)
        self._mailbox.ask(functools.partial(self._dispatcher.cancel, chosen, grace), timeout)

    def interrupt(self) -> None:
        self.check_owner()
        self.cancel(everything, INTERRUPT_GRACE)

    def close(self) -> None:
        """Finish the work, then end the workers. It does not wait, and a finalizer may call it."""
        if self.supervisor.pid == forks.pid:
            self.closed = True
            self.initializer.forget()
            self._mailbox.post(self.supervisor.begin_shutdown)

    def abort(self) -> None:
        """Close, and stop the work."""
        self.supervisor.exit_grace = _CLOSING_GRACE
        self.close()
        self.cancel(everything, _CLOSING_GRACE)

    def terminate(self, kill: bool) -> None:
        self.check_owner()
        self.close()
        self._mailbox.ask(functools.partial(self._dispatcher.terminate, kill))

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        if self.supervisor.pid != forks.pid:
            return  # a fork that leaves the `with` block it was made in
        try:
            self.close()
            if cancel_futures:
                self.cancel(everything, None)
            if wait:
                self._join()
        except KeyboardInterrupt:
            self.abort()
            self.supervisor.ended.wait_if_safe()
            raise

    def _join(self) -> None:
        """Where waiting could deadlock, the pool is left to end by itself."""
        supervisor = self.supervisor
        if supervisor.ended.wait_if_safe() and threading.current_thread() is not supervisor.callbacks.thread:
            supervisor.callbacks.thread.join()
            supervisor.unread.report()


# For a feature whose work may all be with its reader, where the dispatcher cannot see it. Each is given the pool that
# is interrupted, and what chooses the receivers.
interrupt_listeners: list[Callable[[Pool, Callable[[ResultReceiver], bool]], None]] = []
# Pools whose threads have not ended.
_live: set[Pool] = set()
_exiting = False


def _clear_everywhere(key: bytes) -> None:
    for pool in list(_live):
        pool.supervisor.mailbox.post(functools.partial(pool.supervisor.broadcast, Clear(key)))


def _after_cell(cell: int, interrupted: bool) -> None:
    pools = list(_live)
    if interrupted:
        for pool in pools:
            pool.cancel(lambda receiver: receiver.cell == cell, INTERRUPT_GRACE)
    if any(pool.cell == cell for pool in pools) and any(pool.cell < cell for pool in pools):
        # The cell may have been run before. An error's traceback, or its output, may still hold the pool it made then.
        gc.collect()
        for pool in pools:
            if pool.cell < cell and not pool.closed and ipython.is_only_old_output(pool.executor):
                pool.close()


def _finish_at_exit() -> None:
    """As in `concurrent.futures`, queued work is finished first, unless Ctrl-C is what ended the program."""
    global _exiting
    _exiting = True
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    pools = list(_live)
    try:
        for pool in pools:
            if interrupted:
                pool.abort()
            pool.close()
        for pool in pools:
            pool.shutdown(wait=True, cancel_futures=False)
    except KeyboardInterrupt:
        for pool in pools:
            pool.abort()


of_python.before_threads_are_joined(_finish_at_exit)
per_worker.listeners.append(_clear_everywhere)
ipython.after_cell_callbacks.append(_after_cell)
platform.at_fork(after_in_child=_live.clear)
