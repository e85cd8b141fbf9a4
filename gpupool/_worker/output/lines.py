"""A worker's `sys.stdout` and `sys.stderr`."""

import functools
import io
import os
import re
import threading
from typing import Any

from gpupool._ids import new_id
from gpupool._worker.output.sender import Sender

# The part of a first line that later text has been written over.
_OVERWRITTEN = re.compile(rb"\A[^\n]*\r(?=[^\r\n])")


class Lines(io.RawIOBase):
    """Stands in for stdout or stderr, and sends whole lines. An unfinished one with a carriage return is a bar.

    Its descriptor is the real one, which C code, child processes and forks write to directly.
    """

    def __init__(self, fd: int, sender: Sender) -> None:
        self._fd = fd
        self._sender = sender
        self.is_error = fd == 2
        self.name = "<stderr>" if self.is_error else "<stdout>"
        # By thread: its bar's id and text.
        self._bars: dict[int, tuple[int, bytearray]] = {}

    def fileno(self) -> int:
        return self._fd

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """A task that closes its output does not close the next one's."""

    def write(self, data: Any) -> int:
        sender = self._sender
        if sender.has_log or sender.is_in_fork:
            return os.write(self._fd, data)
        sender.wait_while_held()
        thread = threading.get_ident()
        bar, text = self._bars.pop(thread, (0, None))
        text = text or sender.partial.pop((self.is_error, thread), None) or bytearray()
        start = 0 if bar else len(text)
        text += bytes(data)
        if end := text.rfind(b"\n", start) + 1:
            lines, text, start = bytes(text[:end]), text[end:], 0
            if bar:
                sender.erase(bar)
                bar, lines = 0, _OVERWRITTEN.sub(b"", lines)
            sender.print(self.is_error, lines.decode(errors="replace"))
        if bar or text.find(b"\r", start) >= 0:
            self._draw(thread, bar or new_id(), _OVERWRITTEN.sub(b"", text))
        elif text:
            sender.keep_for_later(self.is_error, text)
        return len(data)

    def _draw(self, thread: int, bar: int, text: bytes) -> None:
        self._bars[thread] = bar, bytearray(text)
        self._sender.endings[self, thread] = functools.partial(self._leave, thread, bar)
        self._sender.draw(bar, self.is_error, text.rstrip(b"\r").decode(errors="replace"))

    def _leave(self, thread: int, bar: int) -> None:
        """The task has ended. As in a plain loop, the next may write over its line, unless that bears its name."""
        sender = self._sender
        sender.erase(bar)
        _, data = self._bars.pop(thread, (0, b""))
        if text := data.decode(errors="replace"):
            sender.print(self.is_error, text.rstrip("\r") + "\n" if sender.prefix else f"\r{text}")
