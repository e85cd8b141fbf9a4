"""A worker's connections to the clients of its batched functions: accepting, the handshake, reading and writing.

Nothing here waits for a client, so one that is slow, stalled or dead costs the others nothing.
"""

import contextlib
from collections.abc import Callable

from gpupool._features.batched import rows
from gpupool._features.batched.handshake import Handshake
from gpupool._features.batched.messages import READ_SIZE, Answer, Goodbye, Request, Serve, Welcome
from gpupool._os.ipc import READ, WRITE, Acceptor, Connection, Selector
from gpupool._os.ipc.busy_wait import busy_wait
from gpupool._protocol.channel import Channel
from gpupool._protocol.messages import Attach, Forget, Release
from gpupool._protocol.status_page import StatusPage
from gpupool._shm.arena import Arena, Block
from gpupool._shm.lending import Borrower, Lender

_BUSY_WAIT_SECONDS = 0.0003
# Past this many, the oldest is dropped.
_MOST_UNAUTHENTICATED = 128
_MOST_ACCEPTED_AT_ONCE = _MOST_UNAUTHENTICATED // 4
# A request's bytes, and room for the pickle around them.
_LARGEST_FRAME = rows.MOST_BYTES + (16 << 20)


class Endpoint:
    """Where the clients of one batched function connect. `on_request` is given each of their requests."""

    def __init__(self, serve: Serve, on_request: "Callable[[ClientHandle, Request], None]") -> None:
        self.key = serve.key
        self.address = serve.address
        self.listener = Acceptor(serve.fd, serve.address)
        self.on_request = on_request


class ClientHandle:
    """The worker's end of the connection of one client, which has passed the handshake."""

    def __init__(self, stream: Connection, endpoint: Endpoint, unflushed: "set[ClientHandle]") -> None:
        """It adds itself to `unflushed` whenever it has something to write."""
        self.stream = stream
        self.endpoint = endpoint
        self.channel = Channel(stream, read_size=READ_SIZE, largest=_LARGEST_FRAME)
        self._unflushed = unflushed
        self.borrower = Borrower()
        self.arena = Arena()
        self.lender = Lender()
        # Whether `arena` has ever been used, and so may have memory to give back.
        self.has_lent = False
        # Whether it has not read all that we have for it.
        self.is_behind = False

    def reply(self, answer: Answer, blocks: list[Block]) -> None:
        if blocks:
            for block in blocks:
                self.channel.attach(block.segment)
            self.has_lent = True
            self.lender.lend(blocks)
        self.channel.put(answer)
        self._unflushed.add(self)


class Connections:
    """All of one worker's endpoints and clients, under one selector that also watches the worker's caller."""

    def __init__(self, caller: Connection, status_page: StatusPage) -> None:
        self._status_page = status_page
        self._clients: set[ClientHandle] = set()
        # Oldest first.
        self._unauthenticated: dict[Handshake, Endpoint] = {}
        self._unflushed: set[ClientHandle] = set()
        self._selector = Selector()
        self._selector.watch(caller, None)
        # Whether the last `read` brought a request.
        self.has_read_request = False

    def open(self, endpoint: Endpoint) -> None:
        self._selector.watch(endpoint.listener, endpoint)

    def close(self, endpoint: Endpoint) -> None:
        """Its clients are told, so that they know that what is unanswered never ran."""
        self._selector.ignore(endpoint.listener)
        endpoint.listener.close()
        for handshake in [one for one, theirs in self._unauthenticated.items() if theirs is endpoint]:
            self._refuse(handshake)
        for client in [one for one in self._clients if one.endpoint is endpoint]:
            client.channel.put(Goodbye())
            with contextlib.suppress(OSError):
                client.channel.flush(wait=False)
            self._drop(client)

    def read(self, timeout: float | None, expect_soon: bool) -> bool:
        """Wait until anything arrives, and take it in. Returns whether the caller has written."""
        self.has_read_request = False
        events = busy_wait(self._selector.select, _BUSY_WAIT_SECONDS) if expect_soon else None
        caller_has_written = False
        for source, mask in events or self._selector.select(timeout):
            if type(source) is ClientHandle:
                if mask & READ:
                    self._receive(source)
                if mask & WRITE or source.channel.has_unsent:
                    self._unflushed.add(source)
            elif type(source) is Endpoint:
                self._accept(source)
            elif source is None:
                caller_has_written = True
            elif source in self._unauthenticated:
                self._authenticate(source)
        return caller_has_written

    def flush(self, also: ClientHandle | None = None) -> None:
        """Write what the clients will take without a wait. `also` has been given a message that is no reply."""
        if also is not None:
            self._unflushed.add(also)
        if not self._unflushed:
            return
        for client in self._unflushed & self._clients:
            try:
                client.channel.flush(wait=False)
            except OSError:
                self._drop(client)
                continue
            # One that does not read its answers is not listened to until it does.
            if client.channel.has_unsent != client.is_behind:
                client.is_behind = not client.is_behind
                self._selector.watch(client.stream, client, WRITE if client.is_behind else READ)
        self._unflushed.clear()

    def tidy(self) -> list[float]:
        """Give back the idle memory of answers. Returns the times at which there will be more."""
        times = []
        for client in self._clients:
            if client.has_lent and (tidy_at := client.arena.tidy()):
                times.append(tidy_at)
                if client.channel.has_unsent:
                    self._unflushed.add(client)
        return times

    def _accept(self, endpoint: Endpoint) -> None:
        with contextlib.suppress(OSError):  # nobody else is waiting
            for _ in range(_MOST_ACCEPTED_AT_ONCE):
                stream = endpoint.listener.accept()
                handshake = Handshake(stream, endpoint.key, endpoint.address, is_client=False)
                self._unauthenticated[handshake] = endpoint
                self._selector.watch(stream, handshake)
                if len(self._unauthenticated) > _MOST_UNAUTHENTICATED:
                    oldest = next(iter(self._unauthenticated))
                    self._refuse(oldest)

    def _authenticate(self, handshake: Handshake) -> None:
        try:
            if not handshake.advance():
                return
        except OSError:
            self._refuse(handshake)
            return
        endpoint = self._unauthenticated.pop(handshake)
        client = ClientHandle(handshake.stream, endpoint, self._unflushed)
        client.channel.put_with_descriptor(Welcome(-1), self._status_page.segment)
        self._clients.add(client)
        self._unflushed.add(client)
        self._selector.watch(client.stream, client)

    def _refuse(self, handshake: Handshake) -> None:
        del self._unauthenticated[handshake]
        self._selector.ignore(handshake.stream)
        handshake.stream.close()

    def _receive(self, client: ClientHandle) -> None:
        try:
            for message in client.channel.receive(wait=False):
                if type(message) is Request:
                    self.has_read_request = True
                    client.endpoint.on_request(client, message)
                elif type(message) is Release:
                    client.lender.take_back(message)
                elif type(message) is Attach:
                    client.borrower.attach(message)
                elif type(message) is Forget:
                    client.borrower.forget(message.id)
        except Exception:  # it has gone, or makes no sense
            self._drop(client)

    def _drop(self, client: ClientHandle) -> None:
        self._clients.remove(client)
        self._selector.ignore(client.stream)
        client.channel.close()
