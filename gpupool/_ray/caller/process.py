"""A worker on a node, as the caller sees it. A thread reads its actor's reports."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from ray.exceptions import GetTimeoutError, RayError

from gpupool._ids import new_id
from gpupool._launch.process import ExitStatus, Notify, Process
from gpupool._os.ipc import Wakeup
from gpupool._protocol.messages import NoRoom, Setup, StartFailed
from gpupool._protocol.status_page import StatusPage
from gpupool._ray.caller import module_source
from gpupool._ray.caller.channel import RemoteChannel
from gpupool._ray.caller.object_store import ObjectStore
from gpupool._ray.caller.reservation import Reservation
from gpupool._ray.wire import Delivery, HoldOutput, Report

# How long an actor gets to kill a worker, before we give the actor up.
_SECONDS_TO_KILL = 10.0
# While an actor has yet to start: between checks of whether it is still wanted, and of whether there is room for it.
_SECONDS_BETWEEN_CHECKS = 0.1
_SECONDS_BETWEEN_ASKING = 2.0
# After this much silence from an actor, we see whether it has had all that we sent, or do without its answer.
_SECONDS_OF_SILENCE = 2.0
# The most by which two machines' clocks are taken to drift apart, in seconds a second.
_CLOCK_DRIFT = 1e-3
_NEVER = float("inf")


class _SentDelivery(NamedTuple):
    number: int
    # 0 if it had none.
    last_ticket: int
    # Ray's reference to the result of the call that carried it. It is ready once the actor has had the delivery.
    call: Any


class RemoteProcess(Process):
    """Does through the worker's actor what a local process does with signals, pipes and shared memory.

    `status_page` is only a copy, which lags by a report. `thread` starts the worker, then reads reports until the last.
    """

    channel: RemoteChannel

    def __init__(self, reservation: Reservation, setup: Setup, store: ObjectStore, notify: Notify) -> None:
        self._reservation = reservation
        self._session = reservation.session
        self._actor = reservation.actor()
        # What the actor knows this worker by.
        self._key = new_id()
        self._notify = notify
        self.status_page = StatusPage()
        self.channel = RemoteChannel(store, self._deliver, notify)
        self.messages = self.channel.wakeup
        self._ended = Wakeup()
        self.sentinel = self._ended

        # Deliveries, oldest first: those that may hold a task yet to start, and those not known to have arrived.
        self._unstarted: collections.deque[_SentDelivery] = collections.deque()
        self._unconfirmed: collections.deque[_SentDelivery] = collections.deque()
        self._last_ticket_sent = 0
        # Ray's reference to the answer to the last `take_back`, if that was waited for.
        self._last_take_back: Any = None
        # And to the answer for the next `is_suspended`.
        self._suspension: Any = None
        self._is_told_to_end = False
        self._is_killed = False
        self._kill_timer: threading.Timer | None = None

        # What `thread` has learned. The offset turns the actor's clock into ours.
        self._node_address = ""
        self._dumps: list[str] = []
        self._clock_offset = _NEVER
        self._clock_read_at = 0.0
        self._is_lost = False
        self._has_ended = False
        self.thread = threading.Thread(target=self._run, args=(setup,), name="gpupool-ray", daemon=True)
        self.thread.start()

    # On the supervisor's thread.

    def _tell(self, method: str, *arguments: object) -> Any:
        """Call a method of the worker's `Relay`, from either thread, and return Ray's reference to the result.

        If Ray has gone, it returns None, and `thread` will report that.
        """
        with contextlib.suppress(ConnectionError), self._session.in_use():
            return self._actor.tell.remote(self._key, method, *arguments)

    def _deliver(self, delivery: Delivery) -> None:
        last_ticket = delivery.tickets[-1] if delivery.tickets else 0
        sent = _SentDelivery(delivery.number, last_ticket, self._tell("send", delivery))
        self._unconfirmed.append(sent)
        while self._unstarted and self._unstarted[0].last_ticket <= self.status_page.started:
            self._unstarted.popleft()
        if delivery.tickets:
            self._last_ticket_sent = last_ticket
            self._unstarted.append(sent)

    def issue(self, numbers: list[int]) -> None:
        self.channel.tickets += numbers

    def take_back(self, patience: float) -> list[int]:
        if self._last_ticket_sent <= self.status_page.started:
            return []
        with contextlib.suppress(RayError, ConnectionError):
            if self._last_take_back is not None and not self._session.is_ready(self._last_take_back):
                patience = 0  # an actor that has kept us waiting once is not waited for again
            answer = self._tell("take_back", self._last_ticket_sent)
            self._last_take_back = None
            if patience and answer is not None:
                self._last_take_back = answer
                return self._session.get(answer, patience) or []
        return []

    def last_started(self, tickets: Iterable[int]) -> int:
        """A lost actor may have started its oldest task without telling us, but only if that had reached it."""
        oldest = min(tickets, default=0)
        call = next((sent.call for sent in self._unstarted if sent.last_ticket >= oldest), None)
        if self._is_lost and oldest > self.status_page.started and call is not None:
            with contextlib.suppress(RayError, ConnectionError):
                self._session.get(call, timeout=0)
                return oldest
        return self.status_page.started

    def has_overrun(self, ticket: int, seconds: float) -> bool:
        """Our copy of the status page does not show that a task has returned until its result has been stored."""
        with contextlib.suppress(RayError, ConnectionError):
            answer = self._tell("has_overrun", ticket, seconds)
            if answer is not None:
                return bool(self._session.get(answer, _SECONDS_OF_SILENCE))
        return True

    def hold_output(self, is_on: bool) -> None:
        self.channel.put(HoldOutput(is_on))

    def is_suspended(self) -> bool:
        is_suspended = False
        with contextlib.suppress(RayError, ConnectionError), self._session.in_use():
            if self._suspension is not None:
                is_suspended = self._session.get(self._suspension, timeout=0)  # a late one is read the next time
            if self.pid is not None:
                self._suspension = self._actor.is_suspended.remote(self.pid)
        return is_suspended

    def take_dumps(self) -> str:
        return "".join(self._dumps.pop(0) for _ in range(len(self._dumps)))

    def has_ended(self) -> bool:
        return self._has_ended

    def interrupt(self) -> None:
        self._tell("interrupt", self.status_page.stop)

    def terminate(self) -> None:
        self._is_told_to_end = True
        self._tell("terminate")

    def kill(self) -> None:
        self._is_killed = True
        self._is_told_to_end = True
        self._tell("kill")
        if self._kill_timer is None and not self._has_ended:
            self._kill_timer = threading.Timer(_SECONDS_TO_KILL, self._reservation.give_up, [self._actor])
            self._kill_timer.daemon = True
            self._kill_timer.start()

    def close(self) -> None:
        if self._kill_timer is not None:
            self._kill_timer.cancel()
        self._unstarted.clear()
        self._unconfirmed.clear()
        self._last_take_back = self._suspension = None
        self.channel.close()
        self._ended.close()

    # On `thread`.

    def _run(self, setup: Setup) -> None:
        self.exit_status = ExitStatus(None, "was ended before it had started")
        try:
            if self._start(setup):
                self.channel.is_open = True
                self._notify()
                self._read_reports()
        except Exception as error:
            self._reservation.give_up(self._actor)
            self._explain_loss(error)
        finally:
            self._has_ended = True
            self._ended.wake()

    def _start(self, setup: Setup) -> bool:
        """Wait for the actor to have room and to start the worker. Returns False if that stops being wanted first."""
        reservation = self._reservation
        with self._session.in_use():
            starting = self._actor.start.remote(self._key, setup)
        ask_at = time.perf_counter() + reservation.seconds_until_asking
        while True:
            with contextlib.suppress(GetTimeoutError):
                self._node_address = self._session.get(starting, _SECONDS_BETWEEN_CHECKS)
                reservation.started_actor = self._actor
                if self._is_told_to_end:  # that request may have overtaken this one
                    self._tell("kill" if self._is_killed else "terminate")
                return True
            # An actor that has started has room. It may also have other workers, which are to end in good order.
            if reservation.started_actor is self._actor:
                continue
            if self._is_told_to_end or self.channel.has_sent_stop:
                reservation.give_up(self._actor)
                return False
            if time.perf_counter() > ask_at:
                ask_at += _SECONDS_BETWEEN_ASKING
                if shortage := reservation.shortage():
                    self.channel.post(NoRoom(f"gpupool's worker {setup.rank} is waiting for {shortage}"))
                    ask_at = _NEVER

    def _read_reports(self) -> None:
        """A report and its arrays are two objects, so that the first can be read while the second is on its way."""
        self._receive = self._actor.receive.options(num_returns=2)
        next_report, next_arrays = self._request_report()
        while True:
            report = self._await_report(next_report)
            self._set_clock(report.now)
            if report.exit_status is not None:
                self._take_in(report, next_arrays)
                self.exit_status = report.exit_status
                self.startup_error = report.startup_error
                return
            following = self._request_report()  # first, so that the actor works on it meanwhile
            self._take_in(report, next_arrays)
            next_report, next_arrays = following
            is_out_of_date = report.buffer_count and self._session.is_ready(next_report)
            if not is_out_of_date:
                self.status_page.since = report.since + self._clock_offset

    def _request_report(self) -> Any:
        with self._session.in_use():
            return self._receive.remote(self._key)

    def _await_report(self, reference: Any) -> Report:
        """It also raises if a delivery has failed.

        Ray can fail one call and not the next, and the actor would wait for that delivery for ever.
        """
        while True:
            with contextlib.suppress(GetTimeoutError):
                report: Report = self._session.get(reference, _SECONDS_OF_SILENCE)
                while self._unconfirmed and self._unconfirmed[0].number < report.deliveries:
                    self._unconfirmed.popleft()
                return report
            with contextlib.suppress(GetTimeoutError):
                while self._unconfirmed:
                    self._session.get(self._unconfirmed[0].call, timeout=0)
                    self._unconfirmed.popleft()

    def _take_in(self, report: Report, arrays_reference: Any) -> None:
        # The task's clock stands still while a result crosses the network, so that none is timed out on an old report.
        self.status_page.since = _NEVER
        self.status_page.started = report.started
        self.pid = report.pid
        if report.dumps:
            self._dumps.append(report.dumps)
        for request in report.module_requests:
            self._tell("answer_module_request", request.number, module_source.find(request.name, request.folders))
        arrays = self._session.get(arrays_reference) if report.buffer_count else []
        self.channel.arrive(report.messages, arrays, self._clock_offset)

    def _set_clock(self, theirs: float) -> None:
        """The quickest report gives the best offset, but clocks drift, so an old one counts for less and less."""
        now = time.perf_counter()
        aged = self._clock_offset + _CLOCK_DRIFT * (now - self._clock_read_at)
        self._clock_offset = min(aged, now - theirs)
        self._clock_read_at = now

    def _explain_loss(self, error: Exception) -> None:
        self._is_lost = True
        where = f", at {self._node_address}" if self._node_address else ""
        self.exit_status = ExitStatus(None, f"was lost with its Ray actor or node{where} ({type(error).__name__})")
        if not self._session.is_current():
            advice = "Shut the pool down before its Ray session."
            self.exit_status = ExitStatus(None, "was lost in a shutdown of Ray", advice)
        elif not self._node_address and getattr(error, "actor_init_failed", False):
            summary = "Ray could not start gpupool on a node. Check that every node has the caller's version of it"
            self.channel.post(StartFailed(summary, str(error)))
        elif not self._node_address:
            self.startup_error = "Ray could not start its actor", str(error)
