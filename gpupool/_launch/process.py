"""What a pool needs of a worker's process."""

import abc
import contextlib
import signal
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from gpupool._os import forks
from gpupool._os.ipc import Connection, Source, pair, pipe
from gpupool._os.memory import system
from gpupool._protocol import tickets
from gpupool._protocol.channel import BaseChannel, Channel
from gpupool._protocol.status_page import StatusPage
from gpupool._protocol.worker_fds import WorkerFds

Notify = Callable[[], None]
_C = TypeVar("_C", bound=forks.Closable)

OTHER_ADVICE = "Pass retries= to have such a task run again."
FAULT_ADVICE = "That is a fault in compiled code; the stack shows what called it."
MEMORY_ADVICE = "A mapped file may have shrunk, or memory run out."
_ADVICE = {
    "SIGKILL": "If nobody killed it, the machine or its container probably ran out of memory.",
    "SIGSEGV": FAULT_ADVICE,
    "SIGBUS": MEMORY_ADVICE,
}


class ExitStatus(NamedTuple):
    """How a process ended. The words follow "the worker"."""

    exitcode: int | None
    description: str
    advice: str = OTHER_ADVICE


def posix_exit_status(exitcode: int) -> ExitStatus:
    if exitcode >= 0:
        return ExitStatus(exitcode, f"exited with code {exitcode}")
    try:
        name = signal.Signals(-exitcode).name
    except ValueError:
        return ExitStatus(exitcode, f"was killed by signal {-exitcode}")
    return ExitStatus(exitcode, f"was killed by {name} (signal {-exitcode})", _ADVICE.get(name, OTHER_ADVICE))


class Process(abc.ABC):
    """A worker, and the caller's end of everything that connects to it."""

    channel: BaseChannel
    status_page: StatusPage
    # Ready when `channel` has messages, and when `has_ended` has news.
    messages: Source
    sentinel: Source
    pid: int | None = None
    exit_status: ExitStatus
    # If it never got to speak: why, and what it or its launcher printed.
    startup_error: tuple[str, str] | None = None

    @abc.abstractmethod
    def issue(self, numbers: list[int]) -> None:
        """Let it start these tasks."""

    @abc.abstractmethod
    def take_back(self, patience: float) -> list[int]:
        """The tickets that it will never claim. An answer that takes longer than `patience` comes as `TakenBack`."""

    def last_started(self, tickets: Iterable[int]) -> int:
        """Once it has ended with these unfinished: the last ticket that it may have started."""
        return self.status_page.started

    def has_overrun(self, ticket: int, seconds: float) -> bool:
        """The board says that this task has run for that long. Whether the board is right."""
        return True

    @abc.abstractmethod
    def take_dumps(self) -> str:
        """The stacks that it has dumped since the last call."""

    @abc.abstractmethod
    def has_ended(self) -> bool:
        """Read the news on `sentinel`, which this may replace."""

    @abc.abstractmethod
    def interrupt(self) -> None:
        """Have it dump its stack, then stop the task that the board names."""

    @abc.abstractmethod
    def terminate(self) -> None: ...

    @abc.abstractmethod
    def kill(self) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class LocalProcess(Process):
    """One on this machine."""

    channel: Channel

    def __init__(self, notify: Notify) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as self._ours:
            self._stream, far = self._pair(theirs)
            self.channel = forks.close_in_forks(Channel(self._stream, notify))
            self._ours.callback(self.channel.close)
            self.messages = self._stream
            self._unclaimed, self._tickets = map(self._own, pipe())
            self.status_page = StatusPage.open()
            self._ours.callback(self.status_page.segment.close_descriptor)
            self._dumps = self._own(system.nameless_file("stack"))
            self._start(
                WorkerFds(far, self._unclaimed.fileno(), self.status_page.segment.fd, self._dumps.fileno()),
                theirs,
            )
            kept = self._ours.pop_all()
        self._ours = kept

    @abc.abstractmethod
    def _start(self, ends: WorkerFds, theirs: contextlib.ExitStack) -> None:
        """`theirs` closes what only the worker needs, once this has returned."""

    def _own(self, resource: _C) -> _C:
        self._ours.callback(resource.close)
        return resource

    def _pair(self, theirs: contextlib.ExitStack) -> tuple[Connection, int]:
        near, far = pair()
        theirs.callback(far.close)
        return self._own(near), far.fileno()

    def issue(self, numbers: list[int]) -> None:
        tickets.issue(self._tickets, numbers)

    def take_back(self, patience: float) -> list[int]:
        return tickets.take_back(self._unclaimed)

    def take_dumps(self) -> str:
        # Both processes share one position in the file.
        size = self._dumps.tell()
        self._dumps.seek(0)
        text = self._dumps.read(size)
        self._dumps.seek(0)
        return text.decode(errors="replace")

    def close(self) -> None:
        self._ours.close()
