"""On a node: workers ask for the caller's modules, and wait while a relay passes the request on."""

import concurrent.futures
import contextlib
import itertools
import secrets
import socket
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, answer_challenge, deliver_challenge

from gpupool._protocol.code import ModuleSource
from gpupool._ray.wire import ModuleRequest


class ModuleRequests:
    """One worker's requests that the caller has yet to answer. Any thread may use it."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called when there is something to `take`."""
        self._wake = wake
        self._lock = threading.Lock()
        self._next_number = itertools.count().__next__
        self._unsent: list[ModuleRequest] = []
        self._answers: dict[int, concurrent.futures.Future[ModuleSource | None]] = {}
        self._is_closed = False

    def ask(self, name: str, folders: list[str] | None) -> ModuleSource | None:
        """Wait for the caller's answer. None means that it has no such module of its own."""
        answer: concurrent.futures.Future[ModuleSource | None] = concurrent.futures.Future()
        with self._lock:
            if self._is_closed:
                return None
            number = self._next_number()
            self._answers[number] = answer
            self._unsent.append(ModuleRequest(number, name, folders))
        self._wake()
        return answer.result()

    def take(self) -> list[ModuleRequest]:
        with self._lock:
            unsent = self._unsent
            self._unsent = []
        return unsent

    def answer(self, number: int, module: ModuleSource | None) -> None:
        if waiting := self._answers.pop(number, None):
            waiting.set_result(module)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for number in list(self._answers):
            self.answer(number, None)


class ModuleServer:
    """The Unix socket that the `RemoteImporter`s of an actor's workers connect to.

    It has a thread that accepts, which lasts as long as the actor, and a thread for each request.
    """

    def __init__(self) -> None:
        self.address = f"\0gpupool-{secrets.token_hex(16)}"
        self.key = secrets.token_bytes(32)
        self.by_rank: dict[int, ModuleRequests] = {}
        listener = Listener(self.address, backlog=socket.SOMAXCONN)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener: Listener) -> None:
        while True:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._serve, args=(listener.accept(),), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        with connection, contextlib.suppress(OSError, EOFError, AuthenticationError):
            # Here and not in `accept`, where one client that stalls would hold up every import.
            deliver_challenge(connection, self.key)
            answer_challenge(connection, self.key)
            rank, name, folders = connection.recv()
            connection.send(self.by_rank[rank].ask(name, folders))
