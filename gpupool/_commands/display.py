"""What `gpupool run` prints: a line for each event, the counts, and at the end each failure with its log's tail."""

import datetime
import os
import shutil
import time
from typing import NamedTuple, TextIO

from gpupool._commands.logs import Attempt
from gpupool._table import printable


class _Running(NamedTuple):
    device: str
    since: float

    def elapsed(self) -> datetime.timedelta:
        return datetime.timedelta(seconds=round(time.monotonic() - self.since))


class Display:
    """On a terminal, the counts are a status line below the events. In a file or a pipe, each event has them."""

    def __init__(self, stream: TextIO, total: int, done: int) -> None:
        """`done` of the `total` lines have succeeded in earlier runs."""
        self._stream = stream
        self._is_terminal = stream.isatty()
        self._status_width = 0
        self._total = total
        self.done = done
        self._running: dict[Attempt, _Running] = {}
        # How each line's last attempt ended, for those that have no retry left.
        self._failures: dict[Attempt, str] = {}

    def started(self, attempt: Attempt, device: str) -> None:
        self._running[attempt] = _Running(device, time.monotonic())
        self._event(f"line {attempt.line.number} started on {device}: {attempt.line.command}")

    def succeeded(self, attempt: Attempt, left_running: list[str]) -> None:
        self.done += 1
        remark = f", but did not wait for this, which is killed: {left_running[0]}" if left_running else ""
        self._ended(attempt, "succeeded", remark)

    def will_retry(self, attempt: Attempt, fault: str) -> None:
        self._ended(attempt, fault, ", and will run again")

    def failed(self, attempt: Attempt, fault: str) -> None:
        self._failures[attempt] = fault
        self._ended(attempt, fault)

    def stopped(self, attempt: Attempt) -> None:
        self._ended(attempt, "was stopped")

    def finish(self) -> None:
        for attempt, fault in sorted(self._failures.items()):
            self.say("")
            self.say(f"Line {attempt.line.number} {fault}: {attempt.line.command}")
            if attempt.log.exists():
                self.say(f"The end of {attempt.log}:")
                for text in attempt.tail() or ["(it wrote nothing)"]:
                    self.say(f"    {text}")
        unfinished = self._total - self.done - len(self._failures)
        self.say("")
        remark = f", {unfinished} not finished" if unfinished else ""
        self.say(f"{self.done} done, {len(self._failures)} failed{remark}")

    def say(self, text: str) -> None:
        """Commands and logs are the user's text, which must not steer the terminal."""
        self._set_status("")
        self._write(f"{printable(text)}\n")

    def redraw(self) -> None:
        if self._is_terminal:
            running = (f"line {one.line.number} {now.device} {now.elapsed()}" for one, now in self._running.items())
            # A line that wraps could not be drawn over.
            self._set_status(" | ".join([self._counts(), *running])[: shutil.get_terminal_size().columns - 1])

    def _ended(self, attempt: Attempt, how: str, remark: str = "") -> None:
        running = self._running.pop(attempt, None)
        after = f" after {running.elapsed()}" if running else ""
        self._event(f"line {attempt.line.number} {how}{after}{remark}")

    def _event(self, text: str) -> None:
        self.say(text if self._is_terminal else f"[{self._counts()}] {text}")
        self.redraw()

    def _counts(self) -> str:
        waiting = self._total - self.done - len(self._failures) - len(self._running)
        return f"{waiting} waiting, {len(self._running)} running, {self.done} done, {len(self._failures)} failed"

    def _set_status(self, text: str) -> None:
        """With spaces and carriage returns alone, which every console knows."""
        if text or self._status_width:
            self._write(f"\r{text.ljust(self._status_width)}\r")
            self._status_width = len(text)

    def _write(self, text: str) -> None:
        encoding = self._stream.encoding
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError:
            # Nobody is reading, which is no reason to lose hours of work. Python's flush at exit must not fail either.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
