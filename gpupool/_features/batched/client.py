"""One process's use of a batched function: which worker gets each call, who reads its answer, and retries.

Callers write their own requests. One thread connects, reads the answers, and sees to whatever went wrong. A caller
that waits, and is alone on its connection, reads its own answer instead.

Ctrl-C may strike a caller at any line. So a caller names the connection that it is changing, which is then broken off,
and adds a call to its next place before it takes it from the last. The thread sends the other callers' calls again.
"""

import collections
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gpupool._errors import GPUPoolError, WorkerCrashedError
from gpupool._features.batched.client_connection import Call, Finished, WorkerConnection
from gpupool._features.batched.directory import Directory, closed_error
from gpupool._features.batched.rows import OutgoingRow
from gpupool._internals import of_python
from gpupool._os.interruptible import Event, Future
from gpupool._os.ipc import READ, WRITE, Selector, Wakeup, watch_owner
from gpupool._os.ipc.busy_wait import busy_wait
from gpupool._shm.arena import Arena

_T = TypeVar("_T")

_RECONNECT_SECONDS = 0.05
# How many batches' worth of our calls one worker may have in flight.
_BATCHES_AHEAD = 2
# Short, since on some systems Ctrl-C gets in only between two waits.
_CALLER_WAIT_SECONDS = 0.1
_BUSY_WAIT_SECONDS = 0.003
# In the selector, it stands for the connection that is reset when the service ends.
_OWNER = object()


def _complete(finished: Finished) -> None:
    """This runs the user's callbacks, so the lock must not be held."""
    for call, value, error in finished:
        if call.future.done():  # an interrupted caller has had it sent twice
            continue
        if error is None:
            call.future.set_result(value)
        else:
            call.future.set_exception(error)


class Client:
    """This process's connections to the workers of one batched function, and its calls. One lock guards them all."""

    def __init__(self, directory: Directory, own_rank: int | None, on_end: Callable[[], object]) -> None:
        """`own_rank` is the worker that this process is, which it does not wait for. `thread` has yet to be started."""
        self._directory = directory
        self._on_end = on_end
        self._to_connect = {rank for rank in range(len(directory.addresses)) if rank != own_rank}
        if not self._to_connect:
            raise GPUPoolError(
                f"batched({directory.name}) cannot be called from a leftover thread of its only worker, "
                "which would have to answer itself. Call it while the task runs."
            )
        self._lock = threading.RLock()
        self._connections: list[WorkerConnection] = []
        # Calls that no worker has room for yet.
        self._waiting: collections.deque[Call] = collections.deque()
        # Calls whose futures the thread is to complete.
        self._finished: Finished = []
        # The connection that the lock's holder is in the middle of changing.
        self._changing: WorkerConnection | None = None
        self._arena = Arena()
        self._next_id = itertools.count(1).__next__
        self._closed = False
        self._ended = Event()
        # Until then, it is worth waiting for the first handshakes rather than loading one worker.
        self._starting_until = time.perf_counter() + _RECONNECT_SECONDS
        self._selector = Selector()
        self._wakeup = Wakeup()
        self._wake = self._wakeup.wake
        self._selector.watch(self._wakeup, None)
        self.thread = threading.Thread(target=self._main, name="gpupool-batched", daemon=True)

    # Any thread.

    def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any], will_wait: bool) -> "Future[Any]":
        """With `will_wait`, this may itself wait for the answer."""
        row = OutgoingRow(self._arena)
        request = row.pack_request(self._next_id(), args, kwargs)
        call = Call(request, row.blocks, self._directory.retries)
        call.future.completer = self.thread
        if of_python.is_lock_held_here(self._lock):  # by the code that a finalizer or a signal handler has stopped
            self._check_open()
            self._waiting.append(call)
            self._wake()
            return call.future
        try:
            if connection := self._under_lock(self._begin, call, will_wait):
                self._read_own_answer(connection, call)
        except BaseException:
            call.is_abandoned = True
            with self._lock:
                self._stop_reading()
                self._wake()
            raise
        return call.future

    def _under_lock(self, change: Callable[..., _T], *args: Any) -> _T:
        """For a caller's thread. No other thread ever finds a connection half changed."""
        with self._lock:
            try:
                return change(*args)
            except BaseException:
                if self._changing is not None:
                    self._changing.break_off()
                raise
            finally:
                self._changing = None

    def _read_own_answer(self, connection: WorkerConnection, call: Call) -> None:
        """Read until `call` is answered. Anything out of the ordinary is left to the client's thread."""
        answer = None
        while answer is None:
            began = time.perf_counter()
            if not (connection.is_prompt and busy_wait(connection.stream.wait, _BUSY_WAIT_SECONDS)):
                connection.stream.wait(_CALLER_WAIT_SECONDS)
            connection.is_prompt = time.perf_counter() - began < _BUSY_WAIT_SECONDS
            answer = self._under_lock(self._read_as_caller, connection, call)
        _complete(answer)

    def close(self) -> None:
        self._closed = True
        self._wake()
        if threading.current_thread() is not self.thread and self._ended.wait_if_safe():
            self.thread.join()

    # A caller that holds the lock.

    def _check_open(self) -> None:
        if self._closed:
            raise closed_error(self._directory.name)

    def _begin(self, call: Call, will_wait: bool) -> WorkerConnection | None:
        """Send the call, or have it wait. Returns its connection if this caller is to read the answer."""
        self._check_open()
        self._stop_reading()  # which this thread is doing only if a finalizer or a signal handler has stopped it
        connection = self._choose() if will_wait and not self._waiting else None
        if connection is None or connection.calls or connection.reader is not None:
            self._waiting.append(call)
            self._send_waiting()
            if len(self._waiting) == 1:
                self._wake()
            return None
        if not connection.is_read_by_thread:
            connection.reader = threading.get_ident()
        self._send(connection, call)
        connection.has_single_caller = True
        if connection.status_page is None or connection.has_unsent:
            self._stop_reading()
        return None if connection.reader is None else connection

    def _read_as_caller(self, connection: WorkerConnection, call: Call) -> Finished | None:
        """None to go on reading. Otherwise the end of `call`, unless that is left to the client's thread."""
        if connection.reader != threading.get_ident():
            return []
        self._changing = connection
        try:
            if connection.status_page is not None:
                connection.handle(connection.receive(), self._finished)
        except (OSError, EOFError):
            connection.status_page = None
        own = [one for one in self._finished if one[0] is call]
        self._finished = [one for one in self._finished if one[0] is not call]
        needs_thread = connection.status_page is None or connection.has_unsent or bool(self._finished)
        if call.request.id in connection.calls and not needs_thread:
            return None
        connection.reader = None
        if needs_thread or connection.calls or self._waiting:
            self._wake()
        return own

    def _stop_reading(self) -> None:
        """Leave to the client's thread any connection that this one reads."""
        for connection in self._connections:
            if connection.reader is not None and connection.reader == threading.get_ident():
                connection.reader = None
                self._wake()

    # Any thread that holds the lock.

    def _choose(self) -> WorkerConnection | None:
        """The free worker with the fewest of our calls. If all are running tasks, the one whose task is youngest."""
        best = None
        least = math.inf, 0, 0.0
        are_all_ready = True
        for connection in self._connections:
            if connection.status_page is None:
                are_all_ready = False
                continue
            busy_since = connection.status_page.busy_since
            # Zero without a task, and otherwise greater for an older one.
            task_order = 1 / busy_since if busy_since else 0.0
            load = task_order, len(connection.calls), connection.last_used
            if load < least:
                best = connection
                least = load
        task_order, in_flight, _ = least
        if not are_all_ready and (task_order or in_flight) and time.perf_counter() < self._starting_until:
            return None  # another is about to be ready
        # What does not fit waits here, for whichever worker is the first to have room.
        return best if in_flight < _BATCHES_AHEAD * self._directory.max_size else None

    def _send_waiting(self) -> None:
        while self._waiting and (connection := self._choose()):
            self._send(connection, self._waiting[0])
            self._waiting.popleft()

    def _send(self, connection: WorkerConnection, call: Call) -> None:
        self._changing = connection
        try:
            connection.send(call)
        except OSError:  # the worker had gone before it could see the call
            connection.status_page = None
            self._waiting.append(call)
            del connection.calls[call.request.id]
        connection.has_single_caller = False
        has_reader = connection.is_read_by_thread or connection.reader is not None
        if connection.has_unsent or connection.status_page is None or not has_reader:
            self._wake()

    # Its own thread.

    def _main(self) -> None:
        owner = None
        try:
            with contextlib.suppress(BlockingIOError):  # then the workers alone will tell us
                owner = watch_owner(self._directory.owner)
                self._selector.watch(owner, _OWNER)
            while not self._closed and self._turn():
                pass
        except ConnectionError:
            pass
        finally:
            if owner is not None:
                owner.close()
            self._end()

    def _turn(self) -> bool:
        """Wait once, and see to what has come. Returns False when the service has ended."""
        with self._lock:
            self._connect()
            if not (self._connections or self._to_connect):
                return False
            for connection in self._connections:
                self._flush_and_watch(connection)
        tidy_at = self._arena.tidy()
        timeout = None
        if self._to_connect or self._waiting:
            timeout = _RECONNECT_SECONDS
        elif tidy_at is not None:
            timeout = tidy_at - time.perf_counter()
        events = self._selector.select(timeout)
        with self._lock:
            if any(source is _OWNER for source, _ in events):
                return False
            for source, mask in events:
                if source is None:
                    self._wakeup.clear()
                elif mask & READ and not source.is_broken_off:
                    self._read(source)
            for connection in self._connections.copy():
                if connection.is_broken_off:
                    self._drop(connection)
                    self._to_connect.add(connection.rank)
                    self._send_again(connection)
            self._send_waiting()
            self._changing = None
            finished, self._finished = self._finished, []
        _complete(finished)
        return True

    def _connect(self) -> None:
        for rank in list(self._to_connect):
            try:
                connection = WorkerConnection(self._directory, rank, self._wake)
            except ConnectionError:  # out of service, or closed
                self._to_connect.remove(rank)
            except OSError:
                continue
            else:
                self._to_connect.remove(rank)
                self._connections.append(connection)
                self._selector.watch(connection.stream, connection)

    def _flush_and_watch(self, connection: WorkerConnection) -> None:
        """Write what is left to write, and decide whether this thread reads the connection."""
        channel = connection.channel
        if channel is None or connection.is_broken_off:
            return
        if channel.has_unsent:
            with contextlib.suppress(OSError):
                channel.flush(wait=False)
        is_idle = connection.status_page is not None and not connection.calls and not channel.has_unsent
        is_left_to_caller = connection.reader is not None or (is_idle and connection.has_single_caller)
        connection.is_read_by_thread = not is_left_to_caller
        if is_left_to_caller:
            self._selector.ignore(connection.stream)
        else:
            self._selector.watch(connection.stream, connection, READ | WRITE if channel.has_unsent else READ)

    def _read(self, connection: WorkerConnection) -> None:
        try:
            messages = connection.receive()
        except (OSError, EOFError) as error:
            self._drop(connection)
            if not isinstance(error, PermissionError):  # which is a failed handshake
                self._to_connect.add(connection.rank)
            self._retry_or_fail(connection)
        else:
            connection.handle(messages, self._finished)

    def _send_again(self, connection: WorkerConnection) -> None:
        """For the calls that were in flight when a caller broke it off. That is no fault of theirs."""
        waiting = set(self._waiting)
        self._waiting += [call for call in connection.calls.values() if not (call.is_abandoned or call in waiting)]

    def _retry_or_fail(self, connection: WorkerConnection) -> None:
        """For the calls that were in flight on a connection that has ended."""
        name = self._directory.name
        device = self._directory.devices[connection.rank]
        for call in connection.calls.values():
            if connection.may_have_run(call.request):
                call.retries -= 1
                call.request = call.request._replace(runs_alone=True)
            if call.retries >= 0:
                self._waiting.append(call)
            else:
                text = f"The worker on {device} died, or was stopped, with this call of batched({name}) in flight."
                advice = "It is being replaced. Give the pool retries= to have such calls sent again."
                error = WorkerCrashedError(f"{text} {advice}", function=name, device=device)
                self._finished.append((call, None, error))

    def _drop(self, connection: WorkerConnection) -> None:
        self._connections.remove(connection)
        self._selector.ignore(connection.stream)
        connection.close()

    def _end(self) -> None:
        self._on_end()
        with self._lock:
            self._closed = True
            calls = list(self._waiting)
            self._waiting.clear()
            for connection in self._connections.copy():
                calls += connection.calls.values()
                self._drop(connection)
            self._wakeup.close()
            self._arena = Arena()  # to let go of its memory
            finished, self._finished = self._finished, []
        _complete(finished + [(call, None, closed_error(self._directory.name)) for call in calls])
        self._ended.set()
