"""Serving batched functions to other processes, on the worker's one thread, between its tasks.

Nothing here waits for a client, so one that is slow, stalled or dead costs the others nothing.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from gpupool._errors import GPUPoolError
from gpupool._features.batched import collate, predictor
from gpupool._features.batched.client import READ_SIZE, open_answer
from gpupool._features.batched.directory import closed_error
from gpupool._features.batched.handshake import Handshake
from gpupool._features.batched.messages import Answer, EndService, Goodbye, Request, Serve, Trying, Welcome
from gpupool._features.batched.worker_batch import Asked, Batches
from gpupool._os import forks
from gpupool._os.ipc import READ, WRITE, Acceptor, Connection, Selector
from gpupool._os.ipc.busy_wait import busy_wait
from gpupool._protocol.channel import Channel
from gpupool._protocol.messages import Attach, Forget, Release
from gpupool._protocol.status_page import StatusPage
from gpupool._shm.arena import Arena
from gpupool._shm.lending import Borrower, Lender
from gpupool._worker.loop import Worker
from gpupool._worker_info import current_worker

_SECONDS_AWAKE = 0.0003
_MOST_EXTRA_LOOKS = 8
_MOST_STRANGERS = 128
# A request's bytes, and room for the pickle around them.
_LARGEST_FRAME = collate.MOST_BYTES + (16 << 20)


class _Guest:
    """A client that has proved itself."""

    def __init__(self, stream: Connection, service: "_Service", status_page: StatusPage) -> None:
        self.stream, self.service = stream, service
        self.channel = Channel(stream, read_size=READ_SIZE, largest=_LARGEST_FRAME)
        self.requests, self.arena = Borrower(), Arena()
        self.is_behind = self.has_lent = False
        self.lender = Lender()
        self.channel.put_with_descriptor(Welcome(-1), status_page.segment)

    def reply(self, answer: Answer, row: collate.Row) -> None:
        for block in row.blocks:
            self.channel.attach(block.segment)
            self.has_lent = True
        self.lender.lend(row.blocks)
        self.channel.put(answer)


class _Service:
    def __init__(self, serve: Serve, batches: Batches) -> None:
        self.serve, self.batches = serve, batches
        self.listener = Acceptor(serve.fd, serve.address)
        # By form: when the oldest request came, and the requests.
        self.waiting: dict[object, tuple[float, list[Asked]]] = {}


class Services:
    def __init__(self, caller: Connection, status_page: StatusPage, is_in_task: Callable[[], bool]) -> None:
        self._status_page, self._is_in_task, self._pid = status_page, is_in_task, forks.pid
        self._open: dict[bytes, _Service] = {}
        self._guests: set[_Guest] = set()
        self._strangers: dict[Handshake, _Service] = {}
        self._has_answered = self._has_heard = False
        self._suspects: list[tuple[_Guest, Asked]] = []
        self._unflushed: set[_Guest] = set()
        self._selector = Selector()
        self._selector.watch(caller, None)
        self._task_lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._open)

    def open(self, serve: Serve, batches: Batches) -> None:
        service = self._open[serve.key] = _Service(serve, batches)
        self._selector.watch(service.listener, service)
        worker = current_worker()
        assert worker is not None
        predictor.local[serve.key] = worker.rank, lambda args, kwargs: self._call_here(service, args, kwargs)

    def close(self, key: bytes) -> None:
        """Clients are told, so that they know that what is unanswered never ran."""
        if (service := self._open.pop(key, None)) is None:
            return
        del predictor.local[key]
        self._selector.ignore(service.listener)
        service.listener.close()
        for handshake in [one for one, theirs in self._strangers.items() if theirs is service]:
            self._turn_away(handshake)
        for guest in [guest for guest in self._guests if guest.service is service]:
            guest.channel.put(Goodbye())
            with contextlib.suppress(OSError):
                guest.channel.flush(wait=False)
            self._drop(guest)

    def close_all(self) -> None:
        for key in list(self._open):
            self.close(key)

    def serve(self, until: float | None) -> bool:
        """Wait for clients or the caller, and run what is due. Returns whether the caller has written."""
        for guest in self._guests:
            if guest.has_lent and (trim_at := guest.arena.tidy()):
                until = min(trim_at, until or trim_at)
                if guest.channel.has_unsent:
                    self._unflushed.add(guest)
        for service in self._open.values():
            for since, _ in service.waiting.values():
                until = min(due := since + service.serve.timeout, until or due)
        from_caller = self._read(None if until is None else until - time.perf_counter())
        # Reading takes time, in which more arrive. Left for later, they would split the clients into two
        # groups that take turns, and each group would pay for a forward pass.
        for _ in range(_MOST_EXTRA_LOOKS):
            if not self._has_heard or from_caller:
                break
            from_caller = self._read(0)
        self._run_due(time.perf_counter())
        return from_caller

    def serve_waiting(self) -> None:
        """Before a task, which may be long: answer all that has come."""
        self._read(0)
        self._run_due(float("inf"))

    def _read(self, timeout: float | None) -> bool:
        from_caller = False
        # Clients that have just been answered are about to ask again.
        events = busy_wait(self._selector.select, _SECONDS_AWAKE) if self._has_answered and timeout != 0 else []
        self._has_answered = self._has_heard = False
        for source, mask in events or self._selector.select(timeout):
            if type(source) is _Guest:
                if mask & READ:
                    self._listen_to(source)
                if mask & WRITE or source.channel.has_unsent:
                    self._unflushed.add(source)
            elif type(source) is _Service:
                self._admit(source)
            elif source is None:
                from_caller = True
            elif source in self._strangers:
                self._question(source)
        return from_caller

    def _admit(self, service: _Service) -> None:
        with contextlib.suppress(OSError):
            for _ in range(_MOST_STRANGERS // 4):
                stream = service.listener.accept()
                handshake = Handshake(stream, service.serve.key, service.serve.address, is_client=False)
                self._strangers[handshake] = service
                self._selector.watch(stream, handshake)
                if len(self._strangers) > _MOST_STRANGERS:
                    self._turn_away(next(iter(self._strangers)))

    def _question(self, handshake: Handshake) -> None:
        try:
            if not handshake.advance():
                return
        except OSError:
            self._turn_away(handshake)
            return
        guest = _Guest(handshake.stream, self._strangers.pop(handshake), self._status_page)
        self._guests.add(guest)
        self._unflushed.add(guest)
        self._selector.watch(guest.stream, guest)

    def _turn_away(self, handshake: Handshake) -> None:
        del self._strangers[handshake]
        self._selector.ignore(handshake.stream)
        handshake.stream.close()

    def _listen_to(self, guest: _Guest) -> None:
        try:
            for message in guest.channel.receive(wait=False):
                if type(message) is Request:
                    self._has_heard = True
                    asked = Asked(message, guest.requests, guest.arena, guest.reply)
                    if message.is_suspect:
                        self._suspects.append((guest, asked))
                    else:
                        guest.service.waiting.setdefault(message[1:3], (time.perf_counter(), []))[1].append(asked)
                elif type(message) is Release:
                    guest.lender.take_back(message)
                elif type(message) is Attach:
                    guest.requests.attach(message)
                elif type(message) is Forget:
                    guest.requests.forget(message.id)
        except Exception:  # it has gone, or makes no sense
            self._drop(guest)

    def _drop(self, guest: _Guest) -> None:
        self._guests.remove(guest)
        self._selector.ignore(guest.stream)
        guest.channel.close()

    def _run_due(self, now: float) -> None:
        for service in self._open.values():
            most = service.serve.max_size
            for form, (since, asked) in list(service.waiting.items()):
                is_due = now >= since + service.serve.timeout
                while len(asked) >= most or (asked and is_due):
                    batch, asked[:most] = asked[:most], []
                    service.batches.answer(batch)
                    self._has_answered = True
                    self._unflushed.update(one.reply.__self__ for one in batch)  # type: ignore[attr-defined]
                    self._flush()
                if not asked:
                    del service.waiting[form]
        suspects, self._suspects = self._suspects, []
        for guest, one in suspects:
            guest.channel.put(Trying(one.request.id))
            self._unflushed.add(guest)
            self._flush()
            guest.service.batches.answer([one])
            self._unflushed.add(guest)
        self._flush()

    def _flush(self) -> None:
        for guest in self._unflushed & self._guests:
            try:
                guest.channel.flush(wait=False)
            except OSError:
                self._drop(guest)
            else:
                # One that does not read its answers is not listened to until it does.
                if guest.channel.has_unsent != guest.is_behind:
                    guest.is_behind = not guest.is_behind
                    self._selector.watch(guest.stream, guest, WRITE if guest.is_behind else READ)
        self._unflushed.clear()

    def _call_here(self, service: _Service, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Future[Any] | None":
        """A task of this pool has the worker already, so its call is a batch of one, at once."""
        if forks.pid != self._pid:
            raise GPUPoolError(
                f"batched({service.serve.name}) cannot be called from a fork of one of its own workers, such as a "
                "DataLoader's: every worker might be waiting for such a fork. Call it from the task, or use two pools."
            )
        if service.listener.is_shut():  # we read of it only between tasks
            raise closed_error(service.serve.name)
        if not self._is_in_task():
            return None
        future: Future[Any] = Future()
        arena, memory = Arena(), Borrower()

        def reply(answer: Answer, row: collate.Row) -> None:
            memory.adopt(block.segment for block in row.blocks)
            value, error = open_answer(answer, memory, "this worker")
            future.set_result(value) if error is None else future.set_exception(error)

        request = collate.Row(arena)
        form = request.add((args, kwargs) if kwargs else args)
        memory.adopt(block.segment for block in request.blocks)
        with self._task_lock:
            service.batches.answer([Asked(Request(0, form, bool(kwargs), request.leaves), memory, arena, reply)])
        return future


def install(worker: Worker) -> None:
    services = Services(worker.connection, worker.interrupts.status_page, lambda: worker.runner.current is not None)

    def start(message: Serve) -> None:
        services.open(message, Batches(message, worker))
        worker.server = services

    def end(message: EndService) -> None:
        services.close(message.key)
        worker.server = services if services else None

    worker.handlers[Serve] = start
    worker.handlers[EndService] = end
    worker.at_exit.append(services.close_all)
