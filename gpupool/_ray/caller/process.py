"""A worker on a node, as the caller sees it. A thread listens to its host, and keeps a copy of its board."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterable
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from gpupool._ids import new_id
from gpupool._launch.process import ExitStatus, Notify, Process
from gpupool._os.ipc import Wakeup
from gpupool._protocol.messages import NoRoom, Setup, StartFailed
from gpupool._protocol.status_page import StatusPage
from gpupool._ray.caller import module_source
from gpupool._ray.caller.channel import RemoteChannel
from gpupool._ray.caller.object_store import Store
from gpupool._ray.caller.reservation import Reservation
from gpupool._ray.wire import Delivery, Report

# How long a host gets to kill a worker, before we give it up.
_SECONDS_TO_KILL = 10.0
# While a host has yet to start: between looks at whether it is still wanted, and at whether there is room for it.
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_ASKING = 0.1, 2.0
# After this much silence from a host, we see whether it has had all that we sent, or do without its answer.
_SECONDS_OF_SILENCE = 2.0
# The most by which two machines' clocks are taken to drift apart, in seconds a second.
_DRIFT = 1e-3
_NEVER = float("inf")


class RemoteProcess(Process):
    channel: RemoteChannel

    def __init__(self, host: Reservation, setup: Setup, store: Store, notify: Notify) -> None:
        self._host, self._actor, self._key, self._notify = host, host.actor(), new_id(), notify
        self.status_page = StatusPage()
        self.channel = RemoteChannel(store, self._deliver, notify)
        self.messages, self._wakeup = self.channel.wakeup, Wakeup()
        self.sentinel = self._wakeup
        # The last ticket of each delivery that may hold a task yet to start, and that delivery's receipt.
        self._receipts: collections.deque[tuple[int, Any]] = collections.deque()
        # The number and receipt of each delivery that is not known to have arrived.
        self._unconfirmed: collections.deque[tuple[int, Any]] = collections.deque()
        self._last_sent = 0
        self._recall: Any = None
        self._dumps: list[str] = []
        self._clock_offset, self._clock_read = _NEVER, 0.0
        self._node = ""
        self._is_lost = self._has_ended = False
        # Once it has been told to end: whether by a kill.
        self._end: bool | None = None
        self._last_resort: threading.Timer | None = None
        self.listener = threading.Thread(target=self._listen, args=(setup,), name="gpupool-ray", daemon=True)
        self.listener.start()

    # The supervisor's thread.

    def _tell(self, method: str, *arguments: object) -> Any:
        """If Ray has gone, the listener will say so."""
        with contextlib.suppress(ConnectionError), self._host.session.in_use():
            return self._actor.tell.remote(self._key, method, *arguments)

    def _deliver(self, delivery: Delivery) -> None:
        receipt = self._tell("send", delivery)
        self._unconfirmed.append((delivery.number, receipt))
        while self._receipts and self._receipts[0][0] <= self.status_page.started:
            self._receipts.popleft()
        if delivery.tickets:
            self._last_sent = delivery.tickets[-1]
            self._receipts.append((self._last_sent, receipt))

    def issue(self, numbers: list[int]) -> None:
        self.channel.tickets += numbers

    def take_back(self, patience: float) -> list[int]:
        if self._last_sent <= self.status_page.started:
            return []
        with contextlib.suppress(RayError, ConnectionError), self._host.session.in_use():
            if self._recall is not None:  # a host that has kept us waiting once is not waited for again
                patience *= bool(ray.wait([self._recall], timeout=0)[0])
            answer, self._recall = self._tell("take_back", self._last_sent), None
            if patience and answer is not None:
                self._recall = answer
                return ray.get(answer, timeout=patience) or []
        return []

    def last_started(self, tickets: Iterable[int]) -> int:
        """A lost host may have started its oldest task without telling us, but only if that had reached it."""
        oldest = min(tickets, default=0)
        receipt = next((receipt for last, receipt in self._receipts if last >= oldest), None)
        if self._is_lost and oldest > self.status_page.started and receipt is not None:
            with contextlib.suppress(RayError, ConnectionError), self._host.session.in_use():
                ray.get(receipt, timeout=0)
                return oldest
        return self.status_page.started

    def has_overrun(self, ticket: int, seconds: float) -> bool:
        """Our copy does not show that a task has returned until its result has been stored."""
        with contextlib.suppress(RayError, ConnectionError):
            if (answer := self._tell("has_overrun", ticket, seconds)) is not None:
                return bool(self._get(answer, _SECONDS_OF_SILENCE))
        return True

    def take_dumps(self) -> str:
        return "".join(self._dumps.pop(0) for _ in range(len(self._dumps)))

    def has_ended(self) -> bool:
        return self._has_ended

    def interrupt(self) -> None:
        self._tell("interrupt", self.status_page.stop)

    def terminate(self) -> None:
        self._end = bool(self._end)
        self._tell("end", False)

    def kill(self) -> None:
        self._end = True
        self._tell("end", True)
        if self._last_resort is None and not self._has_ended:
            self._last_resort = threading.Timer(_SECONDS_TO_KILL, self._host.give_up, [self._actor])
            self._last_resort.daemon = True
            self._last_resort.start()

    def close(self) -> None:
        if self._last_resort is not None:
            self._last_resort.cancel()
        self._receipts.clear()
        self._unconfirmed.clear()
        self._recall = None
        self.channel.close()
        self._wakeup.close()

    # The listener's thread.

    def _listen(self, setup: Setup) -> None:
        self.exit_status = ExitStatus(None, "was ended before it had started")
        try:
            if self._start(setup):
                self.channel.is_open = True
                self._notify()
                self._follow()
        except Exception as error:
            self._host.give_up(self._actor)
            self._explain(error)
        finally:
            self._has_ended = True
            self._wakeup.wake()

    def _get(self, reference: Any, timeout: float | None = None) -> Any:
        with self._host.session.in_use():
            return ray.get(reference, timeout=timeout)

    def _start(self, setup: Setup) -> bool:
        with self._host.session.in_use():
            starting = self._actor.start.remote(self._key, setup)
        ask_at = time.perf_counter() + self._host.patience
        while True:
            with contextlib.suppress(GetTimeoutError):
                self._node = self._get(starting, _SECONDS_BETWEEN_LOOKS)
                self._host.placed = self._actor
                if self._end is not None:  # that request may have overtaken this one
                    self._tell("end", self._end)
                return True
            # A host that has started may have other workers, which are to end in good order.
            if (self._end is not None or self.channel.is_dismissed) and self._host.placed is not self._actor:
                self._host.give_up(self._actor)
                return False
            if time.perf_counter() > ask_at:
                ask_at += _SECONDS_BETWEEN_ASKING
                if self._host.placed is not self._actor and (shortage := self._host.shortage()):
                    self.channel.post(NoRoom(f"gpupool's worker {setup.rank} is waiting for {shortage}"))
                    ask_at = _NEVER

    def _request(self) -> Any:
        with self._host.session.in_use():
            return self._receive.remote(self._key)

    def _await(self, header: Any) -> Report:
        """Ray can fail one call and not the next. The host would wait for that delivery for ever."""
        while True:
            with contextlib.suppress(GetTimeoutError):
                report: Report = self._get(header, _SECONDS_OF_SILENCE)
                while self._unconfirmed and self._unconfirmed[0][0] < report.deliveries:
                    self._unconfirmed.popleft()
                return report
            with contextlib.suppress(GetTimeoutError):
                while self._unconfirmed:
                    self._get(self._unconfirmed[0][1], timeout=0)
                    self._unconfirmed.popleft()

    def _set_clock(self, theirs: float) -> None:
        """The quickest report tells best, but an old one may not outweigh all later ones."""
        now = time.perf_counter()
        self._clock_offset = min(self._clock_offset + _DRIFT * (now - self._clock_read), now - theirs)
        self._clock_read = now

    def _has_come(self, header: Any) -> bool:
        with self._host.session.in_use():
            return bool(ray.wait([header], timeout=0)[0])

    def _follow(self) -> None:
        self._receive = self._actor.receive.options(num_returns=2)
        header, bulk = self._request()
        while True:
            report = self._await(header)
            self._set_clock(report.now)
            following = None if report.exit_status else self._request()
            # No task is timed by old news, while a result crosses the network.
            self.status_page.since, self.status_page.started, self.pid = _NEVER, report.started, report.pid
            self._dumps += [report.dumps] if report.dumps else []
            for number, name, folders in report.questions:
                self._tell("answer", number, module_source.find(name, folders))
            self.channel.arrive(report.messages, self._get(bulk) if report.buffers else [], self._clock_offset)
            if following is None:
                assert report.exit_status is not None
                self.exit_status, self.startup_error = report.exit_status, report.startup_error
                return
            header, bulk = following
            if not (report.buffers and self._has_come(header)):
                self.status_page.since = report.since + self._clock_offset

    def _explain(self, error: Exception) -> None:
        self._is_lost = True
        where = f", at {self._node}" if self._node else ""
        self.exit_status = ExitStatus(None, f"was lost with its Ray actor or node{where} ({type(error).__name__})")
        if not self._host.session.is_current():
            self.exit_status = ExitStatus(
                None, "was lost in a shutdown of Ray", "Shut the pool down before its Ray session."
            )
        elif not self._node and getattr(error, "actor_init_failed", False):
            summary = "Ray could not start gpupool on a node. Check that every node has the caller's version of it"
            self.channel.post(StartFailed(summary, str(error)))
        elif not self._node:
            self.startup_error = "Ray could not start its actor", str(error)
