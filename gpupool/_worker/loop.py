"""The worker's loop. It is one thread, because hand-offs between threads cost more than a small task."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from gpupool._code import per_worker
from gpupool._code.worker.definitions import DefinitionStore
from gpupool._device.device import Device
from gpupool._device.transfers import Transfers
from gpupool._errors import is_gpu_full, summarise
from gpupool._os import machine
from gpupool._os.ipc import Connection, Pipe
from gpupool._os.ipc.busy_wait import busy_wait
from gpupool._protocol import tickets
from gpupool._protocol.channel import Channel
from gpupool._protocol.messages import Clear, Define, Forget, Initialize, Ready, Run, Setup, StartFailed, Stop, Trace
from gpupool._protocol.wire_format import Message
from gpupool._serialize.layout import ByReference
from gpupool._worker import debugger, tracebacks
from gpupool._worker.completion import ContextLostError
from gpupool._worker.garbage import Garbage
from gpupool._worker.inbox import Inbox
from gpupool._worker.interrupts import Interrupts
from gpupool._worker.outbox import Outbox
from gpupool._worker.output import displays
from gpupool._worker.output.capture import OutputCapture
from gpupool._worker.output.labels import Labels
from gpupool._worker.output.log_files import LogFiles
from gpupool._worker.runner import Runner

# How long an idle worker holds the device's copy of its last result, rather than stop to wait for its download.
_LINGER_SECONDS = 0.05
# If the last task came this soon after the one before, the next is worth busy-waiting for.
_BUSY_WAIT_SECONDS = 0.001


class Server(Protocol):
    """Work that reaches a worker from others than its caller, and runs between tasks."""

    def serve(self, until: float | None) -> bool:
        """Wait for clients or the caller, and run what is due. Returns whether the caller has written."""

    def serve_waiting(self) -> None:
        """Before a task, which may be long: answer all that has come."""


class Worker:
    """Runs the tasks that its caller sends, until it is told to stop.

    A feature joins it through `handlers`, `at_exit`, `server` and `runner.actions`.
    """

    def __init__(
        self,
        setup: Setup,
        channel: Channel,
        connection: Connection,
        ticket_pipe: Pipe,
        interrupts: Interrupts,
        device: Device,
    ) -> None:
        is_remote = setup.module_server is not None
        self.setup = setup
        self._channel = channel
        self.connection = connection
        self._tickets = ticket_pipe
        self.interrupts = interrupts
        self.outbox = Outbox(channel)
        self.output = OutputCapture(self.outbox, interrupts, lambda: self.runner.context)
        if setup.has_ipython:
            displays.install(self.output.sender, is_remote)
        debugger.install()
        per_worker.listeners.append(lambda key: self.output.sender.send(Clear(key)))
        self.transfers = Transfers(device, self.outbox.put, ByReference.NONE if is_remote else ByReference.OWN)
        self.definitions = DefinitionStore(self.transfers.fetch, device.torch_device)
        self._inbox = Inbox(channel, self.transfers)
        labels = Labels(self.output.sender, LogFiles(setup.folder_mark))
        self.runner = Runner(self.transfers, self.definitions, interrupts, self._inbox, self.outbox, labels, is_remote)
        self._garbage = Garbage(device)

        # By type, for the messages that wait until no task is running.
        self.handlers: dict[type, Callable[[Any], object]] = {
            Define: self.definitions.define,
            Forget: self._forget,
            Initialize: self._initialize,
            Clear: self._clear,
            Trace: lambda message: self.runner.timer.trace(message.is_on),
            Stop: self._stop,
        }
        self.at_exit: list[Callable[[], None]] = [self.definitions.variables.show_hidden]
        self.server: Server | None = None

        self._is_running = True
        self._has_a_core = 2 * setup.world_size <= (setup.pool_cores or machine.cores())
        self._is_worth_busy_waiting = False

    def run(self, first_messages: list[Message]) -> None:
        self.runner.cpu_models.start()
        try:
            try:
                self._run_until_stopped(first_messages)
            except RuntimeError:  # any call of the driver may be the first to meet a fault of kernels left running
                self.runner.completion.wait_for_kernels(None)
                raise
        except ContextLostError as lost:
            self._send(lost.report)
            raise EOFError from None  # no exit handler can use the device now

    def _run_until_stopped(self, first_messages: list[Message]) -> None:
        self._inbox.others += first_messages
        self._handle_messages()
        while self._is_running:
            if not self._inbox.runs:
                self._idle()
            elif self.server is not None:
                self._serve_then_execute(self.server)
            elif run := self._claim():
                self._execute(run)
        for hook in self.at_exit:
            hook()
        self.runner.completion.wait_for_kernels(None)
        self._send(None)

    def _claim(self) -> Run | None:
        """The next task that is ours to run. Those before it have been taken back."""
        ticket = tickets.claim(self._tickets)
        runs = self._inbox.runs
        while self._is_running:
            while runs:
                run = runs.popleft()
                if run.ticket == ticket:
                    return run
                self.transfers.drop_prefetched(run.items)
            if ticket is None:
                break
            self._receive()
        return None

    def _execute(self, run: Run) -> None:
        inbox = self._inbox
        transfers = self.transfers
        runner = self.runner
        ahead = runner.ahead
        if ahead.fence is not None and not run.may_launch_ahead:  # the task that was to follow was taken back
            runner.completion.wait_for_early_task()
        inbox.has_read_ahead = False
        self._send(runner.run(run))
        # Reading is needed to see two tasks ahead, and to have blocks back before more are made.
        if inbox.runs and not inbox.has_read_ahead and (len(inbox.runs) < 3 or transfers.lender.blocks):
            inbox.read(wait=False)
            transfers.tidy()
        elif transfers.returned_segments:
            transfers.tidy()
        if inbox.others:
            self._handle_messages()
        if runner.timer.lap_ended > self._garbage.next_look:
            self._garbage.collect_if_grown()
        if ahead.fence is not None and (self.server is not None or not ahead.may_overlap_next(run)):
            runner.completion.wait_for_early_task()

    def _serve_then_execute(self, server: Server) -> None:
        status_page = self.interrupts.status_page
        # First, so that clients choose another worker for all that we do not see below.
        status_page.busy_since = time.perf_counter()
        server.serve_waiting()
        if run := self._claim():
            self._execute(run)
        status_page.busy_since = 0.0

    def _idle(self) -> None:
        """Wait for messages, waking only to give back memory."""
        self.runner.completion.wait_for_early_task()
        began = time.perf_counter()
        device = self.transfers.device
        if device.is_copying and (self.server is not None or not self._channel.wait(_LINGER_SECONDS)):
            device.synchronize()
        release_at = self._garbage.while_idle(began, self.runner.loads + self.interrupts.status_page.batches)
        tidy_at = self.transfers.tidy()
        if release_at is None:
            self.runner.cpu_models.set_awake(False)
        elif tidy_at is None or release_at < tidy_at:
            tidy_at = release_at
        if self.outbox.has_unsent or self.transfers.inputs.borrower.ended:
            self._send(None)
        if self.server is not None:
            should_read = self.server.serve(tidy_at)
            if began > self._garbage.next_look:
                self._garbage.collect_if_grown()
            self.output.end_task()
        elif self._is_worth_busy_waiting and busy_wait(self._channel.wait, _BUSY_WAIT_SECONDS):
            should_read = True
        else:
            should_read = tidy_at is None or self._channel.wait(tidy_at - time.perf_counter())
        if release_at is None:
            self.runner.cpu_models.set_awake(True)
        if should_read:
            self._receive()
        self._is_worth_busy_waiting = self._has_a_core and time.perf_counter() - began < _BUSY_WAIT_SECONDS

    def _send(self, message: Message | None) -> None:
        """With the rest of the task's output before it, and the blocks that are free again after it."""
        self.output.end_task()
        if message is not None:
            self.outbox.put(message)
        borrower = self.transfers.inputs.borrower
        if borrower.ended:
            for release in borrower.releases():
                self.outbox.put(release)
        self.outbox.flush()

    def _receive(self) -> None:
        self._inbox.read(wait=True)
        self._handle_messages()

    def _handle_messages(self) -> None:
        while self._inbox.sort():
            self.runner.completion.wait_for_early_task()
            message = self._inbox.others.popleft()
            self.handlers[type(message)](message)
        if self.definitions.has_abandoned:
            self.definitions.free_abandoned()

    def _forget(self, message: Forget) -> None:
        self.definitions.forget(message.id)
        self.transfers.inputs.forget(message.id)
        self._garbage.expect_more()

    def _clear(self, message: Clear) -> None:
        per_worker.drop(message.key)
        self._garbage.expect_more()

    def _initialize(self, message: Initialize) -> None:
        error = self.runner.initialize(message.run) if message.run else None
        self.output.keep()
        if error is None:
            self._send(Ready())
        else:
            tracebacks.annotate(error)
            summary = f"the initializer raised {summarise(error)}"
            self._send(
                StartFailed(summary, tracebacks.format_traceback(error), is_gpu_full(error), in_initializer=True)
            )
            self._is_running = False

    def _stop(self, message: Stop) -> None:
        self._is_running = False
