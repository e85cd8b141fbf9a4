"""On a node: the caller of one worker, on behalf of the real one."""

import collections
import concurrent.futures
import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from gpupool._common import copying
from gpupool._common.arena import Arena, Block
from gpupool._common.channel import READ, WRITE, Bell, Selector
from gpupool._common.channel.frames import flatten, restore
from gpupool._common.loans import Borrower, Bytes
from gpupool._common.memory import Segment, snapshots
from gpupool._common.messages import (
    Attach,
    Buffer,
    Define,
    Done,
    Failed,
    Forget,
    Initialize,
    Message,
    Module,
    Payload,
    Place,
    Release,
    Run,
    Setup,
    TakenBack,
    is_block,
)
from gpupool._parent.launcher import Launcher
from gpupool._ray import wire
from gpupool._ray.wire import Cargo, Delivery, Report

# The board says that a task has begun, and rings no bell. It is looked at only while one is about to.
_SECONDS_BETWEEN_LOOKS = 0.02
_MOST_VOID_TICKETS = 1024

_Held = Block | Segment | Exception


def _own_segment(segment: Segment) -> Segment:
    """The worker has one set of ids for our segments and the caller's parts."""
    segment.id = -segment.id
    return segment


class Relay:
    """Ray calls its methods on several threads, and `receive` on one at a time."""

    def __init__(self, launcher: Launcher, setup: Setup, node: str, fetch: Callable[[Any], Bytes]) -> None:
        self._node, self._fetch = node, fetch
        self._lock, self._bell, self._selector = threading.RLock(), Bell(), Selector()
        self._process = process = launcher.launch(setup.environment, self._bell.ring)
        self._channel = process.channel
        self._channel.put(setup)
        self._arena = Arena(create=lambda size: _own_segment(Segment.create(size)))
        self._results = Borrower(self._bell.ring_quietly)
        # By the caller's id, until it says to forget; and by place, those that a task has kept.
        self._held: dict[int, _Held] = {}
        self._lent: dict[Place, Block] = {}
        self._early: dict[int, tuple[Delivery, dict[int, _Held]]] = {}
        self._next_delivery = 0
        # Tickets: those neither done nor taken back, the last delivered, the last recalled, and those taken back.
        self._open: set[int] = set()
        self._delivered = self._recalled = 0
        self._void: collections.deque[int] = collections.deque(maxlen=_MOST_VOID_TICKETS)
        # For the caller, in order. A result that is still leaving the GPU holds up those behind it.
        self._waiting: collections.deque[Message] = collections.deque()
        self._landed = 0
        self._reported = 0, False
        self._questions: list[tuple[int, str, list[str] | None]] = []
        self._answers: dict[int, concurrent.futures.Future[Module | None]] = {}
        self._serial = itertools.count().__next__
        self._wants_dumps = self._has_ended = self._is_closed = False
        self._is_connected = True
        self._selector.watch(self._bell, self._bell.clear)
        self._selector.watch(process.sentinel, self._on_news)
        assert process.landings is not None
        self._selector.watch(process.landings, self._on_landing)

    # From the caller.

    def send(self, delivery: Delivery) -> None:
        unloaded = {cargo.id: self._unload(cargo) for cargo in delivery.cargo}
        with self._lock:
            self._early[delivery.number] = delivery, unloaded
            while not self._is_closed and (due := self._early.pop(self._next_delivery, None)):
                self._next_delivery += 1
                self._held |= due[1]
                self._pass_on(due[0])
        self._bell.ring()

    def _unload(self, cargo: Cargo) -> _Held:
        try:
            if cargo.snapshot is not None:
                name, size = cargo.snapshot
                return _own_segment(snapshots.hold(f"{self._node}-{name}", size, lambda: self._fetch(cargo.reference)))
            data = self._fetch(cargo.reference)
            block = self._arena.allocate(data.nbytes)
            copying.copy(block.address, data.ctypes.data, data.nbytes, (block, data))
            return block
        except Exception as error:
            return error.with_traceback(None)

    def _pass_on(self, delivery: Delivery) -> None:
        if tickets := [ticket for ticket in delivery.tickets if ticket > self._recalled]:
            self._open.update(tickets)
            self._delivered = tickets[-1]
            self._process.issue(tickets)
        for fields in pickle.loads(delivery.messages):
            match message := restore(fields):
                case Run():
                    if message.ticket in self._open:
                        self._channel.put(self._local_run(message))
                case Define():
                    self._channel.put(message._replace(payload=self._local(message.payload)))
                case Initialize(run) if run is not None:
                    self._channel.put(Initialize(tuple(self._local_run(Run(*run)))))
                case Forget(id) if id in self._held:
                    del self._held[id]
                case _:
                    self._channel.put(message)
        self._flush()

    def _local_run(self, run: Run) -> Run:
        return run._replace(items=[self._local(item) for item in run.items]) if self._held else run

    def _local(self, payload: Payload) -> Payload:
        """With this machine's places for the caller's."""
        buffers: list[Buffer] = []
        for place, nbytes, on_device in payload[2]:
            if not isinstance(place, bytes):
                held = self._held[place[0] if is_block(place) else place[1]]
                if isinstance(held, Exception):
                    return wire.failure(held)
                self._channel.attach(held.segment if isinstance(held, Block) else held)
                place = held.place if isinstance(held, Block) else (str(place[0]), held.id, place[-1])
            buffers.append((place, nbytes, on_device))
        return payload[0], payload[1], tuple(buffers)

    def take_back(self, last_sent: int) -> list[int]:
        """Also those taken back before, of which the caller may not have read yet."""
        with self._lock:
            if not self._is_closed:
                on_their_way = range(max(self._delivered, self._recalled) + 1, last_sent + 1)
                tickets = [*self._process.take_back(0), *on_their_way]
                self._recalled = max(self._recalled, last_sent)
                self._open.difference_update(tickets)
                self._void += tickets
                self._waiting += [TakenBack(tickets)] if tickets else []
                self._bell.ring()
            return list(self._void)

    def interrupt(self, ticket: int) -> None:
        with self._lock:
            if not self._is_closed:
                self._process.board.stop, self._wants_dumps = max(ticket, self._process.board.stop), True
                self._process.interrupt()

    def end(self, kill: bool) -> None:
        with self._lock:
            if not self._is_closed:
                self._process.kill() if kill else self._process.terminate()

    def ask(self, name: str, folders: list[str] | None) -> Module | None:
        answer: concurrent.futures.Future[Module | None] = concurrent.futures.Future()
        with self._lock:
            if self._is_closed:
                return None
            self._answers[number := self._serial()] = answer
            self._questions.append((number, name, folders))
        self._bell.ring()
        return answer.result()

    def answer(self, number: int, module: Module | None) -> None:
        if waiting := self._answers.pop(number, None):
            waiting.set_result(module)

    # To the caller.

    def receive(self) -> tuple[Report, list[Bytes]]:
        """Waits for news. The worker has its blocks back once Ray has stored them and dropped the arrays."""
        timeout: float | None = 0.0
        while True:
            events = self._selector.select(timeout)
            with self._lock:
                for handler, _ in events:
                    handler()
                trim_at = self._arena.tidy()
                self._flush()
                if news := self._news():
                    return news
                started, is_timed = self._reported
                about_to_begin = self._open and not (started in self._open and is_timed)
                timeout = _SECONDS_BETWEEN_LOOKS if about_to_begin else trim_at and trim_at - time.perf_counter()

    def _flush(self) -> None:
        for release in self._results.releases():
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
                block = self._lent.pop(message.place)
                if not message.reusable:
                    block.spoil()
                continue
            if type(message) is Done:
                self._open.discard(message.ticket)
                if message.borrowed:
                    blocks = {held.place: held for held in self._held.values() if isinstance(held, Block)}
                    self._lent.update((place, blocks[place]) for place in message.borrowed)
            self._waiting.append(message)

    def _on_landing(self) -> None:
        count = self._process.take_landings()
        if count is None and self._process.landings is not None:
            self._selector.ignore(self._process.landings)
        self._landed += count or 0

    def _on_news(self) -> None:
        self._selector.ignore(self._process.sentinel)
        self._has_ended = self._process.has_ended()
        if not self._has_ended:
            self._selector.watch(self._process.sentinel, self._on_news)
            return
        while self._is_connected and self._channel.wait(0):
            self._on_messages()
        self._on_landing()

    def _news(self) -> tuple[Report, list[Bytes]] | None:
        process, arrays = self._process, list[Bytes]()
        if self._is_connected:
            self._selector.watch(process.messages, self._on_messages, READ | WRITE * self._channel.has_unsent)
        messages = self._take_messages(arrays)
        started, since, now = process.board.started, process.board.since, time.perf_counter()
        state = started, since <= now
        if not (messages or self._questions or self._has_ended or state != self._reported):
            return None
        dumps = ""
        if self._has_ended or (self._wants_dumps and process.board.stop not in self._open):
            dumps, self._wants_dumps = process.take_dumps(), False
        questions, self._questions, self._reported = self._questions, [], state
        data = pickle.dumps([flatten(message) for message in messages], pickle.HIGHEST_PROTOCOL)
        ending = process.ending if self._has_ended else None
        if ending:
            self._close()
        return Report(
            data, len(arrays), process.pid, now, started, since, dumps, questions, ending, process.stillbirth
        ), arrays

    def _take_messages(self, arrays: list[Bytes]) -> list[Message]:
        def lift(place: Place, nbytes: int) -> Place:
            arrays.append(self._results.borrow(place, nbytes))
            return 0, len(arrays) - 1

        messages: list[Message] = []
        while self._waiting:
            match message := self._waiting.popleft():
                case Done(leaving=True) if not self._landed:
                    if not self._has_ended:
                        self._waiting.appendleft(message)
                        break
                case Done():
                    self._landed -= message.leaving
                    outcomes = wire.with_blocks_moved(message.outcomes, lift)
                    messages.append(
                        Done(message.ticket, outcomes, message.seconds, message.usage, [], False, message.out_of_memory)
                    )
                case Failed(ticket, outcome):
                    messages.append(Failed(ticket, *wire.with_blocks_moved([outcome], lift)))
                case Attach():
                    self._results.attach(message)
                case Forget(id):
                    self._results.forget(id)
                case _:
                    messages.append(message)
        return messages

    def _close(self) -> None:
        self._is_closed = True
        for number in list(self._answers):
            self.answer(number, None)
        self._selector.close()
        self._process.close()
        self._results.close()
        self._bell.close()
        self._held, self._lent, self._early = {}, {}, {}
