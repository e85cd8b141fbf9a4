"""The worker's loop. It is one thread, because hand-offs between threads cost more than a small task."""

import time

from gpupool._code import per_worker
from gpupool._code.worker.definitions import Namespace
from gpupool._device.cpu import Device
from gpupool._device.transfers import Pipeline
from gpupool._errors import summarise
from gpupool._features.batched.worker import Services
from gpupool._features.batched.worker_batch import Batches
from gpupool._os import machine
from gpupool._os.ipc import Connection, Pipe
from gpupool._os.ipc.busy_wait import busy_wait
from gpupool._protocol import tickets
from gpupool._protocol.channel import Channel
from gpupool._protocol.messages import (
    Clear,
    Define,
    EndService,
    Forget,
    Initialize,
    Ready,
    Run,
    Serve,
    StartFailed,
    Stop,
    Trace,
)
from gpupool._protocol.wire_format import Message
from gpupool._serialize.layout import Sends
from gpupool._worker import tracebacks
from gpupool._worker.completion import DeviceLost
from gpupool._worker.inbox import Inbox
from gpupool._worker.interrupts import Interrupts
from gpupool._worker.outbox import Outbox
from gpupool._worker.output import Capture
from gpupool._worker.runner import Runner
from gpupool._worker_info import current_worker

# How long an idle worker holds the device's copy of its last result, rather than stop to wait for it.
_LINGER_SECONDS = 0.05
# If the last task came this soon after the one before, the next is worth staying awake for.
_BRISK_SECONDS = 0.001


class Worker:
    def __init__(
        self,
        channel: Channel,
        stream: Connection,
        ticket_pipe: Pipe,
        interrupts: Interrupts,
        device: Device,
        is_remote: bool,
    ) -> None:
        self._channel, self._tickets = channel, ticket_pipe
        self._outbox = Outbox(channel)
        self._capture = Capture(self._outbox, interrupts)
        per_worker.listeners.append(lambda key: self._capture.send(Clear(key)))
        self._pipeline = Pipeline(device, self._outbox, Sends.NO_HANDLES if is_remote else Sends.OWN_HANDLES)
        self._namespace = Namespace(self._pipeline)
        self._inbox = Inbox(channel, self._pipeline)
        self._runner = Runner(self._pipeline, self._namespace, interrupts, self._inbox, self._outbox, is_remote)
        self._status_page = interrupts.status_page
        self._services = Services(stream, self._status_page, lambda: self._runner.current is not None)
        self._serving = True
        worker = current_worker()
        self._has_a_core = worker is not None and 2 * worker.world_size <= machine.cores()
        self._is_brisk = False

    def serve(self, first_messages: list[Message]) -> None:
        try:
            self._inbox.others += first_messages
            self._handle()
            while self._serving:
                if not self._inbox.runs:
                    self._rest()
                elif self._services:
                    self._serve_then_execute()
                elif run := self._claim():
                    self._execute(run)
            self._services.close_all()
            self._runner.end()
            self._send(None)
        except DeviceLost as lost:
            self._send(lost.report)
            raise EOFError from None  # no exit handler can use the device now

    def _serve_then_execute(self) -> None:
        # First, so that clients choose another worker for all that we do not see below.
        self._status_page.busy_since = time.perf_counter()
        self._services.clear_the_way()
        if run := self._claim():
            self._execute(run)
        self._status_page.busy_since = 0.0

    def _execute(self, run: Run) -> None:
        inbox = self._inbox
        inbox.has_read_ahead = False
        self._send(self._runner.run(run))
        if self._pipeline.leaving:
            self._pipeline.device.wait_until_fixed()
        # Reading is needed to see two tasks ahead, and to have blocks back before more are made.
        if inbox.runs and not inbox.has_read_ahead and (len(inbox.runs) < 3 or self._pipeline.has_lent):
            inbox.read(wait=False)
            self._pipeline.tidy()
        elif self._pipeline.has_handed_over:
            self._pipeline.tidy()
        if inbox.others:
            self._handle()

    def _receive(self) -> None:
        self._inbox.read(wait=True)
        self._handle()

    def _claim(self) -> Run | None:
        """The next task that is ours to run. Those before it have been taken back."""
        ticket = tickets.claim(self._tickets)
        while self._serving:
            while self._inbox.runs:
                if (run := self._inbox.runs.popleft()).ticket == ticket:
                    return run
                self._pipeline.unstage(run.items)
            if ticket is None:
                break
            self._receive()
        return None

    def _rest(self) -> None:
        """Wait for messages, waking only to give back memory."""
        began = time.perf_counter()
        if self._pipeline.device.is_copying and (self._services or not self._channel.wait(_LINGER_SECONDS)):
            self._pipeline.settle()
        deadline = self._pipeline.tidy()
        if self._outbox.has_unsent or self._pipeline.inputs.borrower.ended:
            self._send(None)
        if self._services:
            has_news = self._services.turn(deadline)
            self._capture.end_task()
        else:
            has_news = (self._is_brisk and busy_wait(self._channel.wait, _BRISK_SECONDS)) or deadline is None
            has_news = has_news or self._channel.wait((deadline or 0.0) - time.perf_counter())
        if has_news:
            self._receive()
        self._is_brisk = self._has_a_core and time.perf_counter() - began < _BRISK_SECONDS

    def _send(self, message: Message | None) -> None:
        self._capture.end_task()
        if message is not None:
            self._outbox.put(message)
        if (borrower := self._pipeline.inputs.borrower).ended:
            for release in borrower.releases():
                self._outbox.put(release)
        self._outbox.flush()

    def _handle(self) -> None:
        inbox = self._inbox
        while inbox.sort():
            match message := inbox.others.popleft():
                case Define():
                    self._namespace.define(message)
                case Forget(id):
                    self._namespace.forget(id)
                    self._pipeline.inputs.forget(id)
                case Initialize(run):
                    self._initialize(run)
                case Clear(key):
                    per_worker.drop(key)
                case Serve():
                    self._services.open(message, Batches(message, self._runner, self._pipeline))
                case EndService(key):
                    self._services.close(key)
                    self._runner.stop_serving()
                case Trace(is_on):
                    self._runner.timer.trace(is_on)
                case Stop():
                    self._serving = False

    def _initialize(self, run: Run | None) -> None:
        error = self._runner.initialize(run) if run else None
        self._capture.keep()
        if error is None:
            self._send(Ready())
        else:
            tracebacks.annotate(error)
            self._send(StartFailed(f"the initializer raised {summarise(error)}", tracebacks.format_traceback(error)))
            self._serving = False
