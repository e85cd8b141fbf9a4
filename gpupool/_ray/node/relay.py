"""On a node: the caller of one worker, on behalf of the real one."""

import collections
import contextlib
import math
import pickle
import threading
import time
from typing import NamedTuple

from gpupool._launch.launcher import Launcher
from gpupool._os.ipc import READ, WRITE, Selector, Wakeup
from gpupool._os.ipc.busy_wait import select_precisely
from gpupool._protocol.code import ModuleSource
from gpupool._protocol.messages import Define, Done, Forget, Initialize, NewReports, Release, Run, Setup, TakenBack
from gpupool._protocol.wire_format import restore
from gpupool._ray.node.inbound import Fetch, Inbound, LocalCopies
from gpupool._ray.node.module_server import ModuleRequests
from gpupool._ray.node.outbound import Outbound
from gpupool._ray.wire import Delivery, HoldOutput, Report
from gpupool._shm.lending import Bytes

# The status page says that a task has begun, and wakes nobody. It is checked this often while that is due.
_SECONDS_BETWEEN_CHECKS = 0.02
# How many tickets that have been taken back are remembered.
_MOST_TAKEN_BACK = 1024


class _Progress(NamedTuple):
    """What a report tells of the status page."""

    started: int
    # Whether that task's time is running: it has loaded its arguments, and has not returned.
    is_timed: bool


class Relay:
    """Starts one worker and owns it. It passes on the caller's deliveries, and makes reports of what the worker does.

    It has no thread of its own. Ray calls its methods on several, and `receive`, which does the waiting, on one at a
    time.
    """

    def __init__(self, launcher: Launcher, setup: Setup, node_id: str, fetch: Fetch) -> None:
        self._lock = threading.RLock()
        self._wakeup = Wakeup()
        self._selector = Selector()
        self._process = process = launcher.launch(setup.environment, self._wakeup.wake)
        self._channel = process.channel
        self._channel.put(setup)
        self._inbound = Inbound(self._channel, node_id, fetch)
        self._outbound = Outbound(process.status_page, self._wakeup.wake_from_c)
        self.module_requests = ModuleRequests(self._wakeup.wake)

        # By number: deliveries that have overtaken the one that is due.
        self._early: dict[int, tuple[Delivery, LocalCopies]] = {}
        self._next_delivery = 0

        # Tickets that have been issued, and are neither done nor taken back.
        self._open: set[int] = set()
        self._last_issued = 0
        # The caller has asked for all up to this one back, so any of them that is still on its way is never issued.
        self._asked_back = 0
        self._taken_back: collections.deque[int] = collections.deque(maxlen=_MOST_TAKEN_BACK)

        # As of the last report.
        self._reported = _Progress(started=0, is_timed=False)
        self._reported_at = 0.0
        # The worker has been interrupted, and its stack is to be reported once that task is over.
        self._wants_dumps = False
        self._is_connected = True
        self._has_ended = False
        self._is_closed = False
        self._selector.watch(self._wakeup, self._wakeup.clear)
        self._selector.watch(process.sentinel, self._on_sentinel)

    # From the caller, which names these methods as text in `RemoteProcess._tell`.

    def send(self, delivery: Delivery) -> None:
        copies = self._inbound.copy_in(delivery.buffers)  # outside the lock, since it waits for the network
        with self._lock:
            self._early[delivery.number] = delivery, copies
            while not self._is_closed and self._next_delivery in self._early:
                due, due_copies = self._early.pop(self._next_delivery)
                self._next_delivery += 1
                self._inbound.held |= due_copies
                self._pass_on(due)
        self._wakeup.wake()

    def _pass_on(self, delivery: Delivery) -> None:
        inbound = self._inbound
        tickets = [ticket for ticket in delivery.tickets if ticket > self._asked_back]
        if tickets:
            self._open.update(tickets)
            self._last_issued = tickets[-1]
            self._process.issue(tickets)
        for message in map(restore, pickle.loads(delivery.messages)):
            match message:
                case Run():
                    if message.ticket in self._open:
                        self._channel.put(inbound.local_run(message))
                case Define():
                    self._channel.put(message._replace(payload=inbound.local(message.payload)))
                case Initialize(run) if run is not None:
                    self._channel.put(Initialize(inbound.local_run(run)))
                case Forget(id) if id in inbound.held:
                    del inbound.held[id]
                case HoldOutput(is_on):
                    self._process.hold_output(is_on)
                case _:
                    self._channel.put(message)
        self._flush()

    def take_back(self, last_sent: int) -> list[int]:
        """Returns the tickets taken back, with earlier ones too, since the caller may not have heard of those yet."""
        with self._lock:
            if not self._is_closed:
                on_their_way = range(max(self._last_issued, self._asked_back) + 1, last_sent + 1)
                tickets = [*self._process.take_back(0), *on_their_way]
                self._asked_back = max(self._asked_back, last_sent)
                self._open.difference_update(tickets)
                self._taken_back += tickets
                if tickets:
                    self._outbound.waiting.append(TakenBack(tickets))  # in case it has not waited for this answer
                self._wakeup.wake()
            return list(self._taken_back)

    def has_overrun(self, ticket: int, seconds: float) -> bool:
        status_page = self._process.status_page
        return status_page.started == ticket and status_page.since + seconds <= time.perf_counter()

    def interrupt(self, ticket: int) -> None:
        with self._lock:
            if not self._is_closed:
                status_page = self._process.status_page
                status_page.stop = max(ticket, status_page.stop)
                self._wants_dumps = True
                self._process.interrupt()

    def terminate(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._process.terminate()

    def kill(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._process.kill()

    def answer_module_request(self, number: int, module: ModuleSource | None) -> None:
        self.module_requests.answer(number, module)

    # To the caller.

    def receive(self) -> tuple[Report, list[Bytes]]:
        """Serve the worker until there is something to report."""
        timeout = 0.0
        while True:
            events = select_precisely(self._selector.select, timeout)
            with self._lock:
                for handler, _ in events:
                    handler()
                tidy_at = self._inbound.tidy()
                self._flush()
                if report := self._report():
                    return report
                timeout = self._seconds_to_wait(tidy_at)

    def _seconds_to_wait(self, tidy_at: float | None) -> float:
        """Until the next thing that may happen without waking the selector."""
        if self._outbound.downloads.waiting:
            return self._outbound.downloads.pause()
        now = time.perf_counter()
        is_running = self._reported.started in self._open and self._reported.is_timed
        if self._open and not is_running:  # so one is about to begin
            return _SECONDS_BETWEEN_CHECKS - (now - self._reported_at) % _SECONDS_BETWEEN_CHECKS
        return math.inf if tidy_at is None else tidy_at - now

    def _flush(self) -> None:
        for release in self._outbound.results.releases():
            self._channel.put(release)
        with contextlib.suppress(ConnectionError):  # reading will find that out
            self._channel.flush(wait=False)

    def _on_messages(self) -> None:
        try:
            messages = self._channel.receive(wait=False) if self._is_connected else []
        except EOFError:
            self._is_connected = False
            self._selector.ignore(self._process.messages)
            self._process.kill()
            return
        for message in messages:
            if type(message) is Release:
                self._inbound.lender.take_back(message)
                continue
            if type(message) is NewReports:
                self._process.status_page.report_notices += 1
                self._outbound.waiting += self._process.take_reports()
                continue
            if type(message) is Done:
                self._open.discard(message.ticket)
                if message.borrowed:
                    self._inbound.lend(message.borrowed)
            self._outbound.waiting.append(message)

    def _on_sentinel(self) -> None:
        self._selector.ignore(self._process.sentinel)
        self._has_ended = self._process.has_ended()
        if not self._has_ended:
            self._selector.watch(self._process.sentinel, self._on_sentinel)
            return
        while self._is_connected and self._channel.wait(0):
            self._on_messages()
        self._outbound.waiting += self._process.take_reports()

    def _report(self) -> tuple[Report, list[Bytes]] | None:
        """None if there is nothing to tell. After the last, this relay is closed."""
        process = self._process
        if self._is_connected:
            events = READ | WRITE if self._channel.has_unsent else READ
            self._selector.watch(process.messages, self._on_messages, events)
        messages, arrays = self._outbound.take(self._has_ended)
        module_requests = self.module_requests.take()
        started = process.status_page.started
        since = process.status_page.since
        now = time.perf_counter()
        progress = _Progress(started, is_timed=since <= now)
        # A report costs the caller more than a small task does, so a task's start waits a little for other things.
        has_progressed = progress != self._reported and now >= self._reported_at + _SECONDS_BETWEEN_CHECKS
        if not (messages or module_requests or self._has_ended or has_progressed):
            return None
        self._reported = progress
        self._reported_at = now
        dumps = ""
        if self._has_ended or (self._wants_dumps and process.status_page.stop not in self._open):
            dumps = process.take_dumps()
            self._wants_dumps = False
        exit_status = None
        if self._has_ended:
            exit_status = process.exit_status
            self._close()
        report = Report(
            messages=messages,
            buffer_count=len(arrays),
            deliveries=self._next_delivery,
            pid=process.pid,
            now=now,
            started=started,
            since=since,
            dumps=dumps,
            module_requests=module_requests,
            exit_status=exit_status,
            startup_error=process.startup_error,
        )
        return report, arrays

    def _close(self) -> None:
        self._is_closed = True
        self.module_requests.close()
        self._selector.close()
        self._process.close()
        self._outbound.results.close()
        self._inbound.close()
        self._wakeup.close()
        self._early = {}
