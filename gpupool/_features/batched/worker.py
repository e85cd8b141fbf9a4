"""Serving batched functions, on the worker's one thread, between its tasks: which requests run together, and when."""

import functools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from gpupool._errors import GPUPoolError
from gpupool._features.batched import predictor, rows
from gpupool._features.batched.directory import closed_error
from gpupool._features.batched.messages import Answer, EndService, Request, Serve, Trying
from gpupool._features.batched.worker_batch import Batch, BatchRunner
from gpupool._features.batched.worker_connections import ClientHandle, Connections, Endpoint
from gpupool._os import forks
from gpupool._os.ipc import Connection
from gpupool._protocol.payloads import make
from gpupool._protocol.status_page import StatusPage
from gpupool._serialize.collate import Form
from gpupool._shm.arena import Arena, Block
from gpupool._shm.lending import Borrower
from gpupool._worker.loop import Worker
from gpupool._worker_info import current_worker

_MOST_EXTRA_READS = 8


class _Queue(NamedTuple):
    """Requests that can be stacked together."""

    # When the oldest will have waited for `batch_timeout`.
    due_at: float
    requests: Batch


class _Service:
    """One batched function in this worker, and the requests that wait for it."""

    def __init__(self, serve: Serve, runner: BatchRunner) -> None:
        self.serve = serve
        self.runner = runner
        # By their form, and whether they have keywords.
        self.queues: dict[tuple[Form, bool], _Queue] = {}
        self.to_run_alone: list[tuple[ClientHandle, Request]] = []

    def add(self, client: ClientHandle, request: Request) -> None:
        if request.runs_alone:
            self.to_run_alone.append((client, request))
            return
        key = request.form, request.has_keywords
        queue = self.queues.get(key)
        if queue is None:
            queue = self.queues[key] = make(_Queue, (time.perf_counter() + self.serve.timeout, []))
        queue.requests.append((client, request))


class _OwnTask:
    """A task of this worker as the `Requester` of one call. Its row is copied just as a client's is."""

    def __init__(self) -> None:
        self.borrower = Borrower()
        self.arena = Arena()
        self.future: Future[Any] = Future()

    def reply(self, answer: Answer, blocks: list[Block]) -> None:
        self.borrower.adopt(block.segment for block in blocks)
        value, error = rows.load_answer(answer, self.borrower, "this worker")
        if error is None:
            self.future.set_result(value)
        else:
            self.future.set_exception(error)


class Services:
    """All the batched functions that this worker serves. While there are any, it is its loop's `Server`."""

    def __init__(self, caller: Connection, status_page: StatusPage, is_in_task: Callable[[], bool]) -> None:
        self._connections = Connections(caller, status_page)
        self._is_in_task = is_in_task
        self._pid = forks.pid
        # Both by key.
        self._services: dict[bytes, _Service] = {}
        self._endpoints: dict[bytes, Endpoint] = {}
        # Whether a batch has run since the last read.
        self._has_answered = False
        # The threads of a task take turns. A batched function may itself call another.
        self._task_lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._services)

    def open(self, serve: Serve, runner: BatchRunner) -> None:
        service = _Service(serve, runner)
        endpoint = Endpoint(serve, service.add)
        self._services[serve.key] = service
        self._endpoints[serve.key] = endpoint
        self._connections.open(endpoint)
        worker = current_worker()
        assert worker is not None
        call = functools.partial(self._call_from_task, service, endpoint)
        predictor.served_here[serve.key] = predictor.LocalService(worker.rank, call)

    def close(self, key: bytes) -> None:
        if key in self._services:
            del self._services[key]
            del predictor.served_here[key]
            self._connections.close(self._endpoints.pop(key))

    def close_all(self) -> None:
        for key in list(self._services):
            self.close(key)

    def serve(self, until: float | None) -> bool:
        """Wait for clients or the caller, and run what is due. Returns whether the caller has written."""
        wake_times = self._connections.tidy()
        if until is not None:
            wake_times.append(until)
        for service in self._services.values():
            for queue in service.queues.values():
                wake_times.append(queue.due_at)
        timeout = min(wake_times) - time.perf_counter() if wake_times else None
        # Clients that have just been answered are about to ask again.
        caller_has_written = self._connections.read(timeout, expect_soon=self._has_answered)
        self._has_answered = False
        # Reading takes time, in which more arrive. Left for later, they would split the clients into two
        # groups that take turns, and each group would pay for a forward pass.
        for _ in range(_MOST_EXTRA_READS):
            if caller_has_written or not self._connections.has_read_request:
                break
            caller_has_written = self._connections.read(0, expect_soon=False)
        self._run_due(time.perf_counter())
        return caller_has_written

    def serve_waiting(self) -> None:
        """Before a task, which may be long: answer all that has come."""
        self._connections.read(0, expect_soon=False)
        self._has_answered = False
        self._run_due(math.inf)

    def _run_due(self, now: float) -> None:
        for service in self._services.values():
            self._run_batches(service, now)
        for service in self._services.values():
            while service.to_run_alone:
                client, request = service.to_run_alone.pop(0)
                client.channel.put(Trying(request.id))
                self._connections.flush(also=client)  # now, since the request may kill this worker
                service.runner.answer([(client, request)])
        self._connections.flush()

    def _run_batches(self, service: _Service, now: float) -> None:
        """Run those that are full, and those whose time is up."""
        max_size = service.serve.max_size
        for key, (due_at, requests) in list(service.queues.items()):
            while len(requests) >= max_size or (requests and now >= due_at):
                batch = requests[:max_size]
                del requests[:max_size]
                service.runner.answer(batch)
                self._has_answered = True
                self._connections.flush()
            if not requests:
                del service.queues[key]

    def _call_from_task(
        self, service: _Service, endpoint: Endpoint, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "Future[Any] | None":
        """A task of this pool has the worker already, so its call is a batch of one, at once."""
        if forks.pid != self._pid:
            raise GPUPoolError(
                f"batched({service.serve.name}) cannot be called from a fork of one of its own workers, such as a "
                "DataLoader's: every worker might be waiting for such a fork. Call it from the task, or use two pools."
            )
        if endpoint.listener.is_shut():  # `EndService` is read only between tasks
            raise closed_error(service.serve.name)
        if not self._is_in_task():
            return None
        task = _OwnTask()
        row = rows.OutgoingRow(task.arena)
        request = row.pack_request(0, args, kwargs)
        task.borrower.adopt(block.segment for block in row.blocks)
        with self._task_lock:
            service.runner.answer([(task, request)])
        return task.future


def install(worker: Worker) -> None:
    """Join `batched` to a worker's loop."""
    services = Services(worker.connection, worker.interrupts.status_page, lambda: worker.runner.current is not None)

    def start(message: Serve) -> None:
        services.open(message, BatchRunner(message, worker))
        if message.serves_clients:
            worker.server = services

    def end(message: EndService) -> None:
        services.close(message.key)
        if not services:
            worker.server = None

    worker.handlers[Serve] = start
    worker.handlers[EndService] = end
    worker.at_exit.append(services.close_all)
