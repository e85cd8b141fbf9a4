"""A client's connection to one worker, and the calls that are in flight on it."""

import random
from collections.abc import Callable
from typing import Any

from gpupool._features.batched import rows
from gpupool._features.batched.directory import Directory
from gpupool._features.batched.handshake import Handshake
from gpupool._features.batched.messages import READ_SIZE, Answer, Goodbye, Request, Trying, Welcome
from gpupool._os.interruptible import Future
from gpupool._os.ipc import connect
from gpupool._protocol.channel import Channel
from gpupool._protocol.messages import Attach, Forget, Release
from gpupool._protocol.status_page import StatusPage
from gpupool._protocol.wire_format import Message
from gpupool._shm.arena import Block
from gpupool._shm.lending import Borrower


class Call:
    """One call, until it has its answer. It keeps its request, which may have to be sent again."""

    __slots__ = ("blocks", "future", "is_abandoned", "request", "retries")

    def __init__(self, request: Request, blocks: list[Block], retries: int) -> None:
        self.request = request
        self.blocks = blocks
        self.retries = retries
        # Its caller was interrupted, and never got the future.
        self.is_abandoned = False
        self.future: Future[Any] = Future()
        self.future.set_running_or_notify_cancel()


# Calls that have ended, each with its value or its error. Their futures are completed once the lock has been released.
Finished = list[tuple[Call, Any, BaseException | None]]


class WorkerConnection:
    """The client's end of a connection to one rank. The client's lock guards it.

    It has a `channel` once the handshake is over, and takes requests for as long as it has a `status_page`.
    """

    def __init__(self, directory: Directory, rank: int, wake: Callable[[], None]) -> None:
        """Connects, or raises `OSError`. `wake` is called when there comes to be something to write."""
        address = directory.addresses[rank]
        self.rank = rank
        self.stream = connect(address)
        self._handshake = Handshake(self.stream, directory.key, address, is_client=True)
        self._wake = wake
        self._where = f"worker {rank}, on {directory.devices[rank]}"
        self.channel: Channel | None = None
        self.status_page: StatusPage | None = None
        self._borrower = Borrower()
        # In flight, by their requests' ids.
        self.calls: dict[int, Call] = {}
        # The id of the last request sent. At first it is random, so that clients do not all choose one worker.
        self.last_used = random.random()
        self._said_goodbye = False
        self._trying_id = 0
        self.is_broken_off = False

        # Who reads it, if anyone: the client's thread, or a caller that is waiting anyway, which saves a hand-off.
        self.is_read_by_thread = True
        # That caller's thread, by its id.
        self.reader: int | None = None
        # Whether the last request was the only one in flight, and its caller waited. The next is likely to be so too.
        self.has_single_caller = False
        # Whether the last answer came soon enough to be worth a busy wait for the next.
        self.is_prompt = False

    @property
    def has_unsent(self) -> bool:
        return self.channel is not None and self.channel.has_unsent

    def send(self, call: Call) -> None:
        """Write as much as needs no wait. `call` is in `calls` even if this raises."""
        assert self.channel is not None
        request = call.request
        self.calls[request.id] = call
        self.last_used = request.id
        for block in call.blocks:
            self.channel.attach(block.segment)
        self.channel.put(request)
        self.channel.flush(wait=False)

    def receive(self) -> list[Message]:
        """Read once, without a wait. Raises `OSError` or `EOFError` if the worker has gone."""
        if self.channel is not None:
            return self.channel.receive(wait=False)
        if self._handshake.advance():
            self.channel = Channel(self.stream, self._wake, READ_SIZE)
        return []

    def handle(self, messages: list[Message], finished: Finished) -> None:
        for message in messages:
            match message:
                case Answer():
                    self._on_answer(message, finished)
                case Welcome(fd) if fd >= 0:
                    self.status_page = StatusPage.open(fd)
                    self.status_page.segment.close_descriptor()
                case Attach():
                    self._borrower.attach(message)
                case Forget(id):
                    self._borrower.forget(id)
                case Trying(id):
                    self._trying_id = id
                case Goodbye():
                    self._said_goodbye = True
                    self.status_page = None

    def _on_answer(self, answer: Answer, finished: Finished) -> None:
        assert self.channel is not None
        call = self.calls[answer.id]
        value, error = rows.load_answer(answer, self._borrower, self._where)
        finished.append((call, value, error))
        del self.calls[answer.id]
        for block in answer.blocks:
            self.channel.put(Release(block, True))

    def may_have_run(self, request: Request) -> bool:
        """Once the connection has ended: whether a request that it left unanswered may be what killed the worker."""
        if self._said_goodbye:
            return False
        return request.id == self._trying_id or not request.runs_alone

    def break_off(self) -> None:
        """End it, and wake whoever is reading it. After Ctrl-C we may be in the middle of a message."""
        self.is_broken_off = True
        self.status_page = None
        self.stream.shutdown()

    def close(self) -> None:
        self.break_off()
        if self.channel is None:
            self.stream.close()
        else:
            self.channel.close()
