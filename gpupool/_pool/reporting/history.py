"""Each worker's lifecycle events, on the `gpupool` logger at debug level.

They are logged as they happen. The recent ones are also kept whatever the level, and `stats()` logs those again, so
that a hang can be explained by someone who turns logging on only afterwards.

No level is set and no handler added here: the caller's levels travel to the workers with every task.
"""

import collections
import contextlib
import datetime
import enum
import logging
import reprlib
import time

from gpupool._pool.helper_threads import Callbacks
from gpupool._scheduler.events import Event, Instruction
from gpupool._scheduler.lifecycle import Lifecycle, Record
from gpupool._scheduler.model import WorkerSlot

_logger = logging.getLogger("gpupool")
# Behind a handler that blocks, the oldest are dropped.
_MOST_UNLOGGED = 1024


class HistoryLog:
    """Logs events as they happen, on the callbacks thread, so that no handler can hold up the supervisor."""

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks
        self._unlogged: collections.deque[tuple[WorkerSlot, Record]] = collections.deque(maxlen=_MOST_UNLOGGED)

    def add(self, slot: WorkerSlot, record: Record) -> None:
        if is_wanted():
            self._unlogged.append((slot, record))
            if len(self._unlogged) == 1:  # otherwise `_flush` is on its way, or has not finished
                self._callbacks.put(self._flush)

    def _flush(self) -> None:
        while self._unlogged:
            slot, record = self._unlogged.popleft()
            with contextlib.suppress(Exception):  # a broken handler loses its line, and nothing else
                _logger.debug("worker %d on %s: %s", slot.rank, slot.device, _describe(record))


def is_wanted() -> bool:
    return _logger.isEnabledFor(logging.DEBUG)


def log_recent(lifecycle: Lifecycle, present: str) -> None:
    """Log what a rank is doing and how it got there. Any thread may, and needs no help from the supervisor."""
    slot = lifecycle.slot
    lines = "".join(f"\n  {_describe(record)}" for record in lifecycle.history.copy())
    _logger.debug("worker %d on %s is %s. Its recent history:%s", slot.rank, slot.device, present, lines)


def _describe(record: Record) -> str:
    when = datetime.datetime.now() - datetime.timedelta(seconds=time.perf_counter() - record.time)
    text = f"{when.time().isoformat('milliseconds')} {_as_call(record.event)}"
    if record.task:
        text += f" in {record.task}"
    if record.after is not record.before:
        text += f", {record.before.value} -> {record.after.value}"
    if record.instructions:
        text += ": " + ", ".join(map(_as_call, record.instructions))
    return text


def _as_call(step: Event | Instruction) -> str:
    fields = [f"{name}={_shorten(value)}" for name, value in step._asdict().items() if name != "traceback"]
    name = type(step).__name__
    return f"{name}({', '.join(fields)})" if fields else name


def _shorten(value: object) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    if type(value) is tuple:  # up to a whole queue of tickets
        return reprlib.repr(value)
    return repr(value)
