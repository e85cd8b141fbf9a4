"""The one way by which a task's output leaves its worker: for the caller, or for the task's log."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Hashable

from gpupool._os import forks
from gpupool._protocol.messages import SECONDS_BETWEEN_BAR_LINES, Printed, Redrawn
from gpupool._protocol.wire_format import Message
from gpupool._worker.interrupts import Interrupts
from gpupool._worker.outbox import Outbox

# While output is held, the flag is read again after this long.
_SECONDS_HELD = 0.002
# Where a line begins, or begins again.
_LINE_START = re.compile(r"(?:\A|(?<=\n)|(?<=\r)(?![\r\n]))(?!\Z)")
# What is to be done when a task ends, by what it is for.
Endings = dict[Hashable, Callable[[], None]]
_LINES = object()


class Sender:
    """Sends output as the running task's, and knows what that task has left unfinished. Any thread may use it."""

    def __init__(self, outbox: Outbox, interrupts: Interrupts) -> None:
        self._outbox = outbox
        self._interrupts = interrupts
        self._pid = forks.pid
        # The start of a line, by whether it is for stderr, and by thread.
        self.partial: dict[tuple[bool, int], bytearray] = {}
        # The last is done first. A stream keeps these from one item to the next.
        self.endings: Endings = {}
        # What stands before each of the task's lines.
        self.prefix = ""
        # Whether descriptors 1 and 2 lead to the task's log.
        self.has_log = False
        # By bar, when it was last written there, or else first drawn.
        self._logged_at: dict[int, float] = {}

    @property
    def ticket(self) -> int:
        return self._interrupts.ticket

    @property
    def is_in_fork(self) -> bool:
        """A process that the task has forked has no channel to the caller."""
        return forks.pid != self._pid

    def send(self, message: Message) -> None:
        with self._interrupts.held_off():  # half a message would end the channel
            self._outbox.put(message)
            self._outbox.flush()

    def wait_while_held(self) -> None:
        """As a write to a full pipe would: it is running time, and an interrupt ends it.

        A task that has been interrupted may print its way out.
        """
        while self._interrupts.status_page.holds_output and not self.has_log:
            if self._interrupts.wanted and threading.current_thread() is threading.main_thread():
                return
            time.sleep(_SECONDS_HELD)

    def with_prefix(self, lines: str) -> str:
        prefix = self.prefix
        return _LINE_START.sub(lambda _: prefix, lines) if prefix else lines

    def print(self, is_error: bool, lines: str) -> None:
        if self.has_log:
            with contextlib.suppress(OSError):  # a full disk costs a bar or a record, not the worker
                os.write(2 if is_error else 1, lines.encode(errors="backslashreplace"))
        else:
            self.send(Printed(self.ticket, is_error, self.with_prefix(lines)))

    def draw(self, bar: int, is_error: bool, text: str) -> None:
        """Show `text` in place of the bar's last, until it is erased."""
        now = time.monotonic()
        if not self.has_log:
            self.send(Redrawn(self.ticket, bar, is_error, self.prefix + text if text.strip() else ""))
        elif now >= self._logged_at.setdefault(bar, now) + SECONDS_BETWEEN_BAR_LINES:
            self._logged_at[bar] = now
            self.print(is_error, text + "\n")

    def erase(self, bar: int) -> None:
        self._logged_at.pop(bar, None)
        if not self.has_log:
            self.send(Redrawn(self.ticket, bar, False, ""))

    def keep_for_later(self, is_error: bool, start_of_line: bytearray) -> None:
        self.partial[is_error, threading.get_ident()] = start_of_line
        self.endings[_LINES] = self.end_lines

    def end_lines(self) -> None:
        while self.partial:
            (is_error, _), text = self.partial.popitem()
            self.print(is_error, text.decode(errors="replace") + "\n")

    def end_task(self) -> None:
        while self.endings:  # a thread of the task's may be adding to them
            _, end = self.endings.popitem()
            end()

    def set_aside(self) -> Endings:
        """All but that of unfinished lines. They will not be done until they are put back in `endings`."""
        taken = {key: end for key, end in self.endings.copy().items() if key is not _LINES}
        for key in taken:
            self.endings.pop(key, None)
        return taken
