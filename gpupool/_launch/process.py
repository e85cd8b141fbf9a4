"""A worker's process as the caller sees it: talking to it, signalling it, and learning how it ended."""

import abc
import contextlib
import signal
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from gpupool._os import forks, processes
from gpupool._os.ipc import Source, pair, pipe
from gpupool._os.memory import system
from gpupool._protocol import tickets
from gpupool._protocol.channel import BaseChannel, Channel
from gpupool._protocol.messages import Reported
from gpupool._protocol.report_file import ReportReader
from gpupool._protocol.status_page import StatusPage
from gpupool._protocol.worker_fds import WorkerFds

# Wakes the thread that serves a process. Any thread may call it.
Notify = Callable[[], None]
_C = TypeVar("_C", bound=forks.Closable)

FAULT_ADVICE = "That is a fault in compiled code; the stack shows what called it."
MEMORY_ADVICE = "A mapped file may have shrunk, or memory run out."
_ADVICE = {
    "SIGKILL": "If nobody killed it, the machine or its container probably ran out of memory.",
    "SIGSEGV": FAULT_ADVICE,
    "SIGBUS": MEMORY_ADVICE,
}


class ExitStatus(NamedTuple):
    """How a process ended, and what to tell the user. `description` completes a sentence that begins "The worker"."""

    exitcode: int | None
    description: str
    advice: str = ""


def posix_exit_status(exitcode: int) -> ExitStatus:
    if exitcode >= 0:
        return ExitStatus(exitcode, f"exited with code {exitcode}")
    try:
        name = signal.Signals(-exitcode).name
    except ValueError:
        return ExitStatus(exitcode, f"was killed by signal {-exitcode}")
    return ExitStatus(exitcode, f"was killed by {name} (signal {-exitcode})", _ADVICE.get(name, ""))


class Process(abc.ABC):
    """A worker's process, here or on another node, and the caller's end of everything that connects to it."""

    channel: BaseChannel
    status_page: StatusPage
    # For a selector: ready when `channel` has messages.
    messages: Source
    # For a selector: ready when `has_ended` should be called.
    sentinel: Source
    # None until it is known.
    pid: int | None = None
    # Valid once `has_ended` has returned True.
    exit_status: ExitStatus
    # If it ended before its first message: why, and what it or its launcher printed.
    startup_error: tuple[str, str] | None = None

    @abc.abstractmethod
    def issue(self, numbers: list[int]) -> None:
        """Issue these tickets, each of which lets it start one task."""

    @abc.abstractmethod
    def take_back(self, patience: float) -> list[int]:
        """Take back the tickets that it has not claimed, and return them.

        If the answer takes more than `patience` seconds, it comes later, as a `TakenBack` message.
        """

    def last_started(self, tickets: Iterable[int]) -> int:
        """The last ticket that it may have started, once it has ended with `tickets` unfinished."""
        return self.status_page.started

    def has_overrun(self, ticket: int, seconds: float) -> bool:
        """Confirm that this task has run for `seconds`, as the status page says. A remote one's page may be stale."""
        return True

    def hold_output(self, is_on: bool) -> None:
        self.status_page.holds_output = is_on

    @abc.abstractmethod
    def is_suspended(self) -> bool:
        """Whether it is held, as by SIGSTOP. It never waits, so a remote one's answer is from the call before."""

    @abc.abstractmethod
    def take_dumps(self) -> str:
        """The stacks that it has dumped since the last call."""

    def take_reports(self) -> list[Reported]:
        """What its tasks have reported since the last call. A remote one's come as messages instead."""
        return []

    @abc.abstractmethod
    def has_ended(self) -> bool:
        """Whether it has ended. Call it when `sentinel` is ready. It may replace `sentinel`."""

    @abc.abstractmethod
    def interrupt(self) -> None:
        """Have it dump its stack, then stop the task that the status page says is to stop."""

    @abc.abstractmethod
    def terminate(self) -> None: ...

    @abc.abstractmethod
    def kill(self) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class LocalProcess(Process):
    """A worker's process on this machine. It owns the caller's descriptors for it, until `close`."""

    channel: Channel

    def __init__(self, notify: Notify) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as self._ours:
            connection, their_end = pair()
            theirs.callback(their_end.close)
            self._connection = self._own(connection)
            self.channel = forks.close_in_forks(Channel(self._connection, notify))
            self._ours.callback(self.channel.close)
            self.messages = self._connection
            self._ticket_reader, self._ticket_writer = map(self._own, pipe())
            self.status_page = StatusPage.open()
            self._ours.callback(self.status_page.segment.close_descriptor)
            self._dumps = self._own(system.nameless_file("stack"))
            self._reports = self._own(ReportReader(self.status_page))
            fds = WorkerFds(
                channel=their_end.fileno(),
                tickets=self._ticket_reader.fileno(),
                status_page=self.status_page.segment.fd,
                dumps=self._dumps.fileno(),
                reports=self._reports.file.fileno(),
            )
            self._start(fds, theirs)
            # It has started, so what is ours must outlive this block.
            kept = self._ours.pop_all()
        self._ours = kept

    @abc.abstractmethod
    def _start(self, fds: WorkerFds, theirs: contextlib.ExitStack) -> None:
        """Start the process. `theirs` closes what only the worker needs, once this has returned."""

    def _own(self, resource: _C) -> _C:
        self._ours.callback(resource.close)
        return resource

    def issue(self, numbers: list[int]) -> None:
        tickets.issue(self._ticket_writer, numbers)

    def take_back(self, patience: float) -> list[int]:
        return tickets.take_back(self._ticket_reader)

    def is_suspended(self) -> bool:
        return self.pid is not None and processes.system.is_suspended(self.pid)

    def take_dumps(self) -> str:
        # Both processes share one position in the file.
        size = self._dumps.tell()
        self._dumps.seek(0)
        text = self._dumps.read(size)
        self._dumps.seek(0)
        return text.decode(errors="replace")

    def take_reports(self) -> list[Reported]:
        return self._reports.take()

    def close(self) -> None:
        self._ours.close()
