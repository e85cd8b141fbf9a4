"""The logs folder: a log for each run of a command, and a record of each success.

    line-7.log      "$ ", the command and a newline, and then all that the command wrote
    line-7.2.log    the same, for a retry or a later run
    line-7.2.done   the command and a newline, in UTF-8: that run exited with 0
    lock            held by the `gpupool run` that is using the folder

The `.done` files are a stored format, which later versions must read. Their names mean nothing.
"""

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock

from gpupool._commands.lines import Line

_TAIL_BYTES = 64 << 10
_TAIL_LINES = 10
_TAIL_COLUMNS = 500
# A terminal's sequences for colours and the cursor, and for titles and links.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)")


class Attempt(NamedTuple):
    """One run of a line, and its files."""

    line: Line
    log: Path

    @property
    def record(self) -> Path:
        return self.log.with_suffix(".done")

    @property
    def _heading(self) -> bytes:
        return f"$ {self.line.command}\n".encode()

    @contextlib.contextmanager
    def new_log(self) -> Iterator[BinaryIO]:
        with open(self.log, "ab", buffering=0) as log:
            log.write(self._heading)
            yield log

    def record_success(self) -> None:
        self.record.write_bytes(f"{self.line.command}\n".encode())

    def has_succeeded(self) -> bool:
        return self.record.exists() and _recorded_command(self.record) == self.line.command

    def tail(self) -> list[str]:
        """The log's last lines as a terminal would have left them, or none if it has gone."""
        try:
            with open(self.log, "rb") as log:
                size = log.seek(0, os.SEEK_END)
                log.seek(max(len(self._heading), size - _TAIL_BYTES))
                text = log.read(_TAIL_BYTES).decode(errors="replace")
        except OSError:
            return []
        # A progress bar draws each state over the last, after a carriage return.
        lines = (line.rstrip().rpartition("\r")[2] for line in _ESCAPES.sub("", text).split("\n"))
        shown = [line.expandtabs() for line in lines if line][-_TAIL_LINES:]
        return [line if len(line) <= _TAIL_COLUMNS else f"{line[:_TAIL_COLUMNS]}..." for line in shown]


def _recorded_command(record: Path) -> str | None:
    """None if the record was cut short, since what is left may spell another command."""
    text = record.read_text("utf-8", errors="replace")
    return text.removesuffix("\n") if text.endswith("\n") else None


class Logs:
    """A logs folder, which this process alone uses until `close`. Raises `ValueError` if it cannot."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = filelock.FileLock(folder / "lock")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
            self._successes = collections.Counter(map(_recorded_command, folder.glob("*.done")))
        except filelock.Timeout:
            raise ValueError(f"another gpupool run is using {folder}. Wait for it, or give another --logs") from None
        except OSError as error:
            raise ValueError(f"cannot keep logs in {folder}: {error}") from None

    def close(self) -> None:
        self._lock.release()

    def still_to_run(self, lines: list[Line]) -> list[Line]:
        """Each earlier success of a command stands for one line that has it."""
        unmatched = self._successes.copy()
        left = []
        for line in lines:
            if unmatched[line.command]:
                unmatched[line.command] -= 1
            else:
                left.append(line)
        return left

    def new_attempt(self, line: Line) -> Attempt:
        """Its files will replace none that are here."""
        name = f"line-{line.number}"
        names = itertools.chain([name], (f"{name}.{count}" for count in itertools.count(2)))
        attempts = (Attempt(line, self.folder / f"{name}.log") for name in names)
        return next(one for one in attempts if not (os.path.lexists(one.log) or os.path.lexists(one.record)))
