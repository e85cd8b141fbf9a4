"""On a node: workers ask for the caller's modules, and wait while a relay passes the question on."""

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
from gpupool._ray.wire import Question


class Questions:
    """One worker's. Any thread may use it."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake, self._lock, self._serial = wake, threading.Lock(), itertools.count().__next__
        self._unsent: list[Question] = []
        self._answers: dict[int, concurrent.futures.Future[ModuleSource | None]] = {}
        self._is_closed = False

    def ask(self, name: str, folders: list[str] | None) -> ModuleSource | None:
        answer: concurrent.futures.Future[ModuleSource | None] = concurrent.futures.Future()
        with self._lock:
            if self._is_closed:
                return None
            self._answers[number := self._serial()] = answer
            self._unsent.append((number, name, folders))
        self._wake()
        return answer.result()

    def take(self) -> list[Question]:
        with self._lock:
            unsent, self._unsent = self._unsent, []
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
    """Where a host's workers ask. It lasts as long as the host."""

    def __init__(self) -> None:
        self.address, self.key = f"\0gpupool-{secrets.token_hex(16)}", secrets.token_bytes(32)
        self.by_rank: dict[int, Questions] = {}
        listener = Listener(self.address, backlog=socket.SOMAXCONN)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener: Listener) -> None:
        while True:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._serve, args=(listener.accept(),), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        with connection, contextlib.suppress(OSError, EOFError, AuthenticationError):
            # Here and not in `accept`, where one guest that stalls would hold up every import.
            deliver_challenge(connection, self.key)
            answer_challenge(connection, self.key)
            rank, name, folders = connection.recv()
            connection.send(self.by_rank[rank].ask(name, folders))
