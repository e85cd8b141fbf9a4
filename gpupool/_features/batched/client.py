"""One process's connections to the workers that serve a batched function.

Callers write their own requests. One thread reads the answers, connects, and sees to whatever went wrong.
"""

import collections
import contextlib
import itertools
import random
import threading
import time
from collections.abc import Callable
from typing import Any

from gpupool._errors import GPUPoolError, RemoteTraceback, TransferError, WorkerCrashedError, summarise_with_origin
from gpupool._features.batched import collate
from gpupool._features.batched.directory import Directory, closed_error
from gpupool._features.batched.handshake import Handshake
from gpupool._features.batched.messages import Answer, Goodbye, Request, Trying, Welcome
from gpupool._os.interruptible import Future
from gpupool._os.ipc import READ, WRITE, Selector, Wakeup, connect, watch_owner
from gpupool._os.ipc.busy_wait import busy_wait
from gpupool._protocol.channel import Channel
from gpupool._protocol.messages import Attach, Forget, Release
from gpupool._protocol.status_page import StatusPage
from gpupool._protocol.wire_format import Message
from gpupool._shm.arena import Arena
from gpupool._shm.lending import Borrower

READ_SIZE = 128 << 10
_SECONDS_TO_REDIAL = 0.05
_BATCHES_AHEAD = 2
# Short, since on some systems Ctrl-C gets in only between two waits.
_LEADER_PATIENCE = 0.1
_PROMPT_SECONDS = 0.003
_OWNER = object()


def open_answer(answer: Answer, source: Borrower, where: str) -> tuple[Any, BaseException | None]:
    try:
        value = collate.unpack(answer.form, answer.leaves, source)
    except Exception as error:
        return None, TransferError(f"cannot unpickle the answer from {where}: {summarise_with_origin(error)}")
    if answer.traceback is None:
        return value, None
    object.__setattr__(value, "__cause__", RemoteTraceback(f"in {where}:\n{answer.traceback.rstrip()}"))
    return None, value


class _Call:
    __slots__ = ("future", "request", "retries", "row")

    def __init__(self, request: Request, row: collate.Row, retries: int) -> None:
        self.request, self.row, self.retries = request, row, retries
        self.future: Future[Any] = Future()
        self.future.set_running_or_notify_cancel()


class _Line:
    """A connection to one rank. It carries requests once it has that worker's board."""

    def __init__(self, rank: int, handshake: Handshake) -> None:
        self.rank, self.handshake, self.stream = rank, handshake, handshake.stream
        self.channel: Channel | None = None
        self.status_page: StatusPage | None = None
        self.answers = Borrower()
        self.calls: dict[int, _Call] = {}
        self.last_used = random.random()
        self.said_goodbye = False
        self.trying = 0
        # Who reads it: the client's thread, or a caller that is waiting anyway, which saves a hand-off.
        self.is_watched, self.is_led, self.suits_leader = True, False, False
        # Whether its last answer came soon enough to be worth staying awake for.
        self.is_prompt = False

    def break_off(self) -> None:
        """After Ctrl-C, which may have come in the middle of a message; and to wake a leader."""
        self.status_page = None
        self.stream.shutdown()


_Finished = list[tuple[_Call, Any, BaseException | None]]


def _settle(finished: _Finished) -> None:
    for call, value, error in finished:
        call.future.set_result(value) if error is None else call.future.set_exception(error)


class Client:
    def __init__(self, directory: Directory, own_rank: int | None, on_end: Callable[[], object]) -> None:
        """`own_rank` is the worker that this process is, which it does not wait for."""
        self._directory, self._on_end = directory, on_end
        self._to_dial = {rank for rank in range(len(directory.addresses)) if rank != own_rank}
        if not self._to_dial:
            raise GPUPoolError(
                f"batched({directory.name}) cannot be called from a leftover thread of its only worker, "
                "which would have to answer itself. Call it while the task runs."
            )
        self._lock = threading.Lock()
        self._lines: list[_Line] = []
        self._waiting: collections.deque[_Call] = collections.deque()
        self._arena, self._serial = Arena(), itertools.count(1).__next__
        self._closed = False
        self._settled_at = time.perf_counter() + _SECONDS_TO_REDIAL
        self._selector, self._wakeup = Selector(), Wakeup()
        self._wake = self._wakeup.wake
        self._selector.watch(self._wakeup, None)
        self.thread = threading.Thread(target=self._main, name="gpupool-batched", daemon=True)

    # Any thread.

    def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any], will_wait: bool) -> "Future[Any]":
        row = collate.Row(self._arena)
        form = row.add((args, kwargs) if kwargs else args)
        call = _Call(Request(self._serial(), form, bool(kwargs), row.leaves), row, self._directory.retries)
        with self._lock:
            if self._closed:
                raise closed_error(self._directory.name)
            line = None if self._waiting or not will_wait else self._choose()
            if line is not None and not line.calls and not line.is_led:
                line.is_led = not line.is_watched
                self._send(line, call)
                line.suits_leader = True
                line = line if line.is_led else None
            else:
                line = None
                self._waiting.append(call)
                self._route()
                if len(self._waiting) == 1:
                    self._wake()
        if line is not None:
            self._lead(line, call)
        return call.future

    def _lead(self, line: _Line, call: _Call) -> None:
        """Read the line until `call` is answered. Anything out of the ordinary is left to the client's thread."""
        finished: _Finished = []
        try:
            while line.status_page is not None and line.channel is not None and not line.channel.has_unsent:
                began = time.perf_counter()
                if not (line.is_prompt and busy_wait(line.stream.wait, _PROMPT_SECONDS)):
                    line.stream.wait(_LEADER_PATIENCE)
                line.is_prompt = time.perf_counter() - began < _PROMPT_SECONDS
                with self._lock:
                    try:
                        messages = line.channel.receive(wait=False)
                        self._handle(line, messages, finished)
                    except (OSError, EOFError):
                        line.status_page = None
                    except BaseException:
                        line.break_off()
                        raise
                if finished or call.request.id not in line.calls:
                    break
        finally:
            with self._lock:
                line.is_led = False
                if (
                    line.calls
                    or line.status_page is None
                    or self._waiting
                    or (line.channel and line.channel.has_unsent)
                ):
                    self._wake()
            _settle(finished)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._wake()
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def _choose(self) -> _Line | None:
        """The free worker with the least of ours. If all are running tasks, the one whose task is youngest."""
        best, least, incomplete = None, (float("inf"), 0, 0.0), False
        for line in self._lines:
            if line.status_page is None:
                incomplete = True
                continue
            busy_since = line.status_page.busy_since
            if (load := (busy_since and 1 / busy_since, len(line.calls), line.last_used)) < least:
                best, least = line, load
        if incomplete and (least[0] or least[1]) and time.perf_counter() < self._settled_at:
            return None  # another is about to be ready
        # What does not fit waits here, for whichever worker is the first to have room.
        return best if least[1] < _BATCHES_AHEAD * self._directory.max_size else None

    def _route(self) -> None:
        while self._waiting and (line := self._choose()):
            self._send(line, self._waiting.popleft())

    def _send(self, line: _Line, call: _Call) -> None:
        assert line.channel is not None
        line.calls[call.request.id], line.last_used = call, call.request.id
        try:
            for block in call.row.blocks:
                line.channel.attach(block.segment)
            line.channel.put(call.request)
            line.channel.flush(wait=False)
        except OSError:
            line.status_page = None  # it had gone before it could see the call
            self._waiting.appendleft(line.calls.pop(call.request.id))
        except BaseException:
            line.break_off()
            line.is_led = False
            self._wake()
            raise
        line.suits_leader = False
        if line.channel.has_unsent or line.status_page is None or not (line.is_watched or line.is_led):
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
        with self._lock:
            self._dial()
            if not (self._lines or self._to_dial):
                return False
            for line in self._lines:
                self._flush(line)
        trim_at = self._arena.tidy()
        timeout = _SECONDS_TO_REDIAL if self._to_dial or self._waiting else trim_at and trim_at - time.perf_counter()
        finished: _Finished = []
        events = self._selector.select(timeout)
        try:
            with self._lock:
                if any(source is _OWNER for source, _ in events):
                    return False
                for source, mask in events:
                    if source is None:
                        self._wakeup.clear()
                    elif mask & READ:
                        self._read(source, finished)
                self._route()
        finally:
            _settle(finished)
        return True

    def _dial(self) -> None:
        for rank in list(self._to_dial):
            address = self._directory.addresses[rank]
            try:
                line = _Line(rank, Handshake(connect(address), self._directory.key, address, True))
            except ConnectionError:  # out of service, or closed
                self._to_dial.remove(rank)
            except OSError:
                continue
            else:
                self._to_dial.remove(rank)
                self._lines.append(line)
                self._selector.watch(line.stream, line)

    def _flush(self, line: _Line) -> None:
        if line.channel is not None:
            if line.channel.has_unsent:
                with contextlib.suppress(OSError):
                    line.channel.flush(wait=False)
            is_quiet = (
                line.suits_leader and line.status_page is not None and not (line.calls or line.channel.has_unsent)
            )
            line.is_watched = not (line.is_led or is_quiet)
            if line.is_watched:
                self._selector.watch(line.stream, line, READ | WRITE * line.channel.has_unsent)
            else:
                self._selector.ignore(line.stream)

    def _read(self, line: _Line, finished: _Finished) -> None:
        try:
            if line.channel is None:
                if line.handshake.advance():
                    line.channel = Channel(line.stream, self._wake, READ_SIZE)
                return
            messages = line.channel.receive(wait=False)
        except (OSError, EOFError) as error:
            self._hang_up(line, finished, redial=not isinstance(error, PermissionError))
            return
        self._handle(line, messages, finished)

    def _handle(self, line: _Line, messages: list[Message], finished: _Finished) -> None:
        assert line.channel is not None
        for message in messages:
            match message:
                case Answer():
                    where = f"worker {line.rank}, on {self._directory.devices[line.rank]}"
                    finished.append((line.calls.pop(message.id), *open_answer(message, line.answers, where)))
                    for place in message.places:
                        line.channel.put(Release(place, True))
                case Welcome(fd) if fd >= 0:
                    line.status_page = StatusPage.open(fd)
                    line.status_page.segment.close_descriptor()
                case Attach():
                    line.answers.attach(message)
                case Forget(id):
                    line.answers.forget(id)
                case Trying(id):
                    line.trying = id
                case Goodbye():
                    line.said_goodbye, line.status_page = True, None

    def _hang_up(self, line: _Line, finished: _Finished, redial: bool) -> None:
        self._drop(line)
        if redial:
            self._to_dial.add(line.rank)
        name, device = self._directory.name, self._directory.devices[line.rank]
        for call in line.calls.values():
            may_have_run = not line.said_goodbye and (call.request.id == line.trying or not call.request.is_suspect)
            if may_have_run:
                call.retries -= 1
                call.request = call.request._replace(is_suspect=True)
            if call.retries >= 0:
                self._waiting.append(call)
            else:
                text = f"The worker on {device} died, or was stopped, with this call of batched({name}) in flight."
                advice = "It is being replaced. Give the pool retries= to have such calls sent again."
                finished.append((call, None, WorkerCrashedError(f"{text} {advice}", function=name, device=device)))

    def _drop(self, line: _Line) -> None:
        self._lines.remove(line)
        self._selector.ignore(line.stream)
        line.break_off()
        (line.channel or line.stream).close()

    def _end(self) -> None:
        self._on_end()
        with self._lock:
            self._closed = True
            calls = [*self._waiting, *(call for line in self._lines for call in line.calls.values())]
            self._waiting.clear()
            for line in self._lines.copy():
                self._drop(line)
            self._wakeup.close()
            self._arena = Arena()
        for call in calls:
            call.future.set_exception(closed_error(self._directory.name))
