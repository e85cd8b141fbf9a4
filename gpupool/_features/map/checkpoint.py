"""Making a map resumable: finding the items that are done, and storing each new result before it is yielded."""

import collections
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from gpupool._checkpoint.job import Job
from gpupool._checkpoint.store import Entry, Store
from gpupool._errors import CheckpointError
from gpupool._features.map.items import Arguments
from gpupool._os import forks
from gpupool._pool.pool import Pool
from gpupool._pool.task import Results

_CLOSE_TIMEOUT = 30.0


class Checkpoint:
    """One map's use of a `Store`.

    Writes happen on the pool's callback thread, where they hold up no worker, and shutdown waits for them.
    """

    def __init__(self, path: str | os.PathLike[str], pool: Pool, function: Any, constants: dict[int, object]) -> None:
        self._writer = pool.supervisor.callbacks
        self._errands = pool.supervisor.errands
        self._pid = forks.pid
        self._unwritten: collections.deque[Callable[[], None]] = collections.deque()
        self._is_read_by_writer = False
        # By task and position in it: the entry of each item that is being computed.
        self._entries: dict[int, dict[int, Entry]] = {}
        self._closing = False
        self._has_reader = False
        self._lock = threading.RLock()
        self._store = Store(path, Job({"function": function}, constants, pool.initializer))

    def look_up(self, index: int, position: int, args: Arguments) -> Entry | None:
        """A placeholder for the item's result, if that is stored. Call once for each item, in order."""
        [entry] = self._store.find([args])
        if entry.row is not None:
            return entry
        self._entries.setdefault(index, {})[position] = entry
        return None

    def store(self, index: int, results: Results, then: Callable[[Results | BaseException], None]) -> None:
        """Write a task's new results, and call `then` with the results, or with the error that kept them out."""
        entries = self._entries.pop(index, None)
        if entries is None:
            then(results)
            return
        write = functools.partial(self._write, entries, results, then)
        if not self._errands.is_on_own_thread():
            write()
            return
        self._unwritten.append(write)
        if self._is_read_by_writer:
            self._errands.run(id(self), self._write_next)
        else:
            self._writer.run(self._write_next)

    def before_waiting(self) -> None:
        """For the reader. A done-callback would wait for ever for writes that are queued behind it."""
        if threading.current_thread() is self._writer.thread and not self._is_read_by_writer:
            self._is_read_by_writer = True
            for _ in range(len(self._unwritten)):
                self._write_next()

    def _write_next(self) -> None:
        try:
            write = self._unwritten.popleft()
        except IndexError:  # the reader has done it
            return
        write()

    def _write(
        self, entries: dict[int, Entry], results: Results, then: Callable[[Results | BaseException], None]
    ) -> None:
        done = {position: value for position, (value, error) in enumerate(results) if error is None}
        positions = [position for position in entries if position in done]
        try:
            self._store.write([entries[position] for position in positions], [done[position] for position in positions])
        except (CheckpointError, MemoryError) as failure:
            then(failure)
        else:
            del done  # the reader may free a result as soon as it has it
            then(results)

    def fill_in(self, results: Results) -> None:
        """Replace each placeholder among `results` by the result that it stands for."""
        entries = {position: value for position, (value, _) in enumerate(results) if type(value) is Entry}
        if entries:
            for position, value in zip(entries, self._store.read([*entries.values()]), strict=True):
                results[position] = value, None

    def begin_reading(self) -> None:
        with self._lock:
            self._has_reader = True

    def all_written(self) -> None:
        """Close the file if nobody is reading the map, which must not keep it locked against the next run."""
        with self._lock:
            if not self._has_reader:
                self._store.close()

    def close(self) -> None:
        """Wait for the queued writes, and close the file now, so that a rerun does not find it locked."""
        if not self._closing and self._pid == forks.pid:
            self._closing = True
            self._writer.wait_for_earlier(_CLOSE_TIMEOUT)
            self._store.close()
