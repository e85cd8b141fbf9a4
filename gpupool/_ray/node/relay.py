"""On a node: the caller of one worker, on behalf of the real one."""

import collections
import contextlib
import math
import pickle
import threading
import time

from gpupool._launch.launcher import Launcher
from gpupool._os.ipc import READ, WRITE, Selector, Wakeup
from gpupool._os.ipc.busy_wait import select_precisely
from gpupool._protocol.code import ModuleSource
from gpupool._protocol.messages import Define, Done, Forget, Initialize, Release, Run, Setup, TakenBack
from gpupool._protocol.wire_format import restore
from gpupool._ray.node.inbound import Fetch, Inbound, Unloaded
from gpupool._ray.node.module_server import Questions
from gpupool._ray.node.outbound import Outbound
from gpupool._ray.wire import Delivery, Report
from gpupool._shm.lending import Bytes

# The status page says that a task has begun, and wakes nobody. It is looked at while that is due.
_SECONDS_BETWEEN_LOOKS = 0.02
_MOST_VOID_TICKETS = 1024


class Relay:
    """Ray calls its methods on several threads, and `receive` on one at a time."""

    def __init__(self, launcher: Launcher, setup: Setup, node: str, fetch: Fetch) -> None:
        self._lock, self._wakeup, self._selector = threading.RLock(), Wakeup(), Selector()
        self._process = process = launcher.launch(setup.environment, self._wakeup.wake)
        self._channel = process.channel
        self._channel.put(setup)
        self._inbound, self._outbound = (
            Inbound(self._channel, node, fetch),
            Outbound(process.status_page, self._wakeup.wake_from_c),
        )
        self.questions = Questions(self._wakeup.wake)
        self._early: dict[int, tuple[Delivery, Unloaded]] = {}
        self._next_delivery = 0
        # Tickets: those neither done nor taken back, the last delivered, the last recalled, and those taken back.
        self._open: set[int] = set()
        self._delivered = self._recalled = 0
        self._void: collections.deque[int] = collections.deque(maxlen=_MOST_VOID_TICKETS)
        # The last ticket started and whether its clock was running, as of the last report; and when that was.
        self._reported, self._reported_at = (0, False), 0.0
        self._wants_dumps = self._has_ended = self._is_closed = False
        self._is_connected = True
        self._selector.watch(self._wakeup, self._wakeup.clear)
        self._selector.watch(process.sentinel, self._on_news)

    # From the caller.

    def send(self, delivery: Delivery) -> None:
        unloaded = self._inbound.unload(delivery.cargo)
        with self._lock:
            self._early[delivery.number] = delivery, unloaded
            while not self._is_closed and (due := self._early.pop(self._next_delivery, None)):
                self._next_delivery += 1
                self._inbound.held |= due[1]
                self._pass_on(due[0])
        self._wakeup.wake()

    def _pass_on(self, delivery: Delivery) -> None:
        inbound = self._inbound
        if tickets := [ticket for ticket in delivery.tickets if ticket > self._recalled]:
            self._open.update(tickets)
            self._delivered = tickets[-1]
            self._process.issue(tickets)
        for fields in pickle.loads(delivery.messages):
            match message := restore(fields):
                case Run():
                    if message.ticket in self._open:
                        self._channel.put(inbound.local_run(message))
                case Define():
                    self._channel.put(message._replace(payload=inbound.local(message.payload)))
                case Initialize(run) if run is not None:
                    self._channel.put(Initialize(inbound.local_run(run)))
                case Forget(id) if id in inbound.held:
                    del inbound.held[id]
                case _:
                    self._channel.put(message)
        self._flush()

    def take_back(self, last_sent: int) -> list[int]:
        """Also those taken back before, of which the caller may not have read yet."""
        with self._lock:
            if not self._is_closed:
                on_their_way = range(max(self._delivered, self._recalled) + 1, last_sent + 1)
                tickets = [*self._process.take_back(0), *on_their_way]
                self._recalled = max(self._recalled, last_sent)
                self._open.difference_update(tickets)
                self._void += tickets
                self._outbound.waiting += [TakenBack(tickets)] if tickets else []
                self._wakeup.wake()
            return list(self._void)

    def has_overrun(self, ticket: int, seconds: float) -> bool:
        status_page = self._process.status_page
        return status_page.started == ticket and status_page.since + seconds <= time.perf_counter()

    def interrupt(self, ticket: int) -> None:
        with self._lock:
            if not self._is_closed:
                self._process.status_page.stop, self._wants_dumps = max(ticket, self._process.status_page.stop), True
                self._process.interrupt()

    def end(self, kill: bool) -> None:
        with self._lock:
            if not self._is_closed:
                self._process.kill() if kill else self._process.terminate()

    def answer(self, number: int, module: ModuleSource | None) -> None:
        self.questions.answer(number, module)

    # To the caller.

    def receive(self) -> tuple[Report, list[Bytes]]:
        """Waits for news."""
        timeout: float | None = 0.0
        while True:
            events = select_precisely(self._selector.select, math.inf if timeout is None else timeout)
            with self._lock:
                for handler, _ in events:
                    handler()
                trim_at = self._inbound.tidy()
                self._flush()
                if news := self._news():
                    return news
                started, is_timed = self._reported
                about_to_begin = self._open and not (started in self._open and is_timed)
                now = time.perf_counter()
                next_look = _SECONDS_BETWEEN_LOOKS - (now - self._reported_at) % _SECONDS_BETWEEN_LOOKS
                timeout = next_look if about_to_begin else trim_at and trim_at - now
                if self._outbound.downloads.waiting:
                    timeout = self._outbound.downloads.pause()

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
            if type(message) is Done:
                self._open.discard(message.ticket)
                if message.borrowed:
                    self._inbound.lend(message.borrowed)
            self._outbound.waiting.append(message)

    def _on_news(self) -> None:
        self._selector.ignore(self._process.sentinel)
        self._has_ended = self._process.has_ended()
        if not self._has_ended:
            self._selector.watch(self._process.sentinel, self._on_news)
            return
        while self._is_connected and self._channel.wait(0):
            self._on_messages()

    def _news(self) -> tuple[Report, list[Bytes]] | None:
        process = self._process
        if self._is_connected:
            self._selector.watch(process.messages, self._on_messages, READ | WRITE * self._channel.has_unsent)
        messages, arrays = self._outbound.take(self._has_ended)
        questions = self.questions.take()
        started, since, now = process.status_page.started, process.status_page.since, time.perf_counter()
        state = started, since <= now
        # A report costs the caller more than a small task does, so that one has begun waits a little for other news.
        has_moved = state != self._reported and now >= self._reported_at + _SECONDS_BETWEEN_LOOKS
        if not (messages or questions or self._has_ended or has_moved):
            return None
        dumps, self._reported, self._reported_at = "", state, now
        if self._has_ended or (self._wants_dumps and process.status_page.stop not in self._open):
            dumps, self._wants_dumps = process.take_dumps(), False
        exit_status = process.exit_status if self._has_ended else None
        if exit_status:
            self._close()
        facts = process.pid, now, started, since, dumps, questions, exit_status, process.startup_error
        return Report(messages, len(arrays), self._next_delivery, *facts), arrays

    def _close(self) -> None:
        self._is_closed = True
        self.questions.close()
        self._selector.close()
        self._process.close()
        self._outbound.results.close()
        self._inbound.close()
        self._wakeup.close()
        self._early = {}
