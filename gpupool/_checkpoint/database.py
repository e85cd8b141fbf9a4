"""A checkpoint's file: an SQLite database that one run at a time has open."""

import contextlib
import ctypes
import os
import pathlib
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from gpupool._errors import CheckpointError
from gpupool._os import forks
from gpupool._os.file_lock import SQLITE_VFS, FileLock

_APPLICATION_ID = 0x67706F6C
_SMALLEST_DATABASE = 512
# Five vectors of 384 floats fill such a page, where a quarter of the default one would stay empty.
_PAGE_BYTES = 8192
# SQLite before 3.32 takes no more than 999 in a statement.
_MOST_PARAMETERS = 512
# By a phrase of the error.
_ADVICE = {
    "locked": (
        "is in use by another run. If that is a map of this program which you have stopped reading, call close() on "
        "its iterator. Otherwise wait for it to end, or use another path"
    ),
    "not a database": "is not a gpupool checkpoint, and has been left as it is. Use another path",
    "full": "cannot be written: the disk is full. What it holds is whole; free some space and run again",
    "disk I/O": "cannot be written or read: the disk is full, or failing. What it holds is whole",
    "malformed": "is damaged. Restore it from a copy, or delete it to start over",
    "unable to open": "cannot be opened. Check that its folder exists and can be written to",
    "readonly": "cannot be written to",
}


class _LeakInForks:
    """Keeps a fork from ever closing the connection, which would remove the log that its parent is writing.

    Every fork calls `close`, which leaks a reference.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def close(self) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._connection))


def _close(resources: contextlib.ExitStack, pid: int) -> None:
    if pid == forks.pid:
        resources.close()


class Database:
    """A connection that any thread may use, inside `using`. This one is a temporary file, which spills from memory."""

    def __init__(self, path: str) -> None:
        """`path` is the checkpoint's."""
        self.path = path
        self._lock = threading.RLock()
        self._resources = contextlib.ExitStack()
        self._close = weakref.finalize(self, _close, self._resources, forks.pid)
        try:
            with self.using():
                self._open()
        except BaseException:
            self._close()
            raise

    def _open(self) -> None:
        self._connect("")
        self.execute("PRAGMA journal_mode = OFF")

    def _connect(self, name: str, is_uri: bool = False) -> None:
        self._db = sqlite3.connect(name, timeout=0, isolation_level=None, check_same_thread=False, uri=is_uri)
        self._leak_in_forks = forks.close_in_forks(_LeakInForks(self._db))
        self._resources.callback(self._db.close)

    @property
    def is_open(self) -> bool:
        return self._close.alive

    def close(self) -> None:
        with self._lock:
            self._close()

    def execute(self, statement: str, parameters: Sequence[object] = ()) -> list[Any]:
        return self._db.execute(statement, parameters).fetchall()

    def select_in(self, query: str, values: Sequence[object]) -> list[Any]:
        """The rows of a query that ends in `IN`, for any number of values."""
        rows = []
        for start in range(0, len(values), _MOST_PARAMETERS):
            some = values[start : start + _MOST_PARAMETERS]
            rows += self.execute(f"{query} (?{',?' * (len(some) - 1)})", some)
        return rows

    def insert_pairs(self, statement: str, flat: Sequence[object]) -> None:
        """Run a statement that ends in `VALUES`, for rows of two columns.

        `executemany` would give up the GIL for each row, and wait for it again behind every busy thread.
        """
        for start in range(0, len(flat), _MOST_PARAMETERS):
            some = flat[start : start + _MOST_PARAMETERS]
            self.execute(f"{statement} (?,?){',(?,?)' * (len(some) // 2 - 1)}", some)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self.using():
            try:
                self.execute("BEGIN IMMEDIATE")
                yield
                self.execute("COMMIT")
            finally:
                if self._db.in_transaction:
                    self.execute("ROLLBACK")

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """Keep other threads out, and turn SQLite's errors into a `CheckpointError` that says what to do."""
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                advice = next((text for phrase, text in _ADVICE.items() if phrase in str(error)), "cannot be used")
                raise CheckpointError(f"the checkpoint {self.path} {advice} ({error})") from None


class CheckpointFile(Database):
    """The checkpoint itself. It holds the file's lock from opening to closing."""

    def __init__(self, path: str, newest_format: int, tables: Sequence[str]) -> None:
        """A new file is in `newest_format`, and is made by the statements in `tables`."""
        self.format = newest_format
        self._tables = tables
        super().__init__(path)

    def _open(self) -> None:
        path = os.path.realpath(self.path)
        # The log is locked too. If the file is deleted or replaced during a run, the next would share that run's log.
        with contextlib.ExitStack() as probe:
            _lock_file(f"{path}-wal", probe, create=False)
        _lock_file(path, self._resources, create=True)
        if os.path.isfile(path) and 0 < os.path.getsize(path) < _SMALLEST_DATABASE:
            raise sqlite3.DatabaseError("file is not a database")
        log_lock = self._resources.enter_context(contextlib.ExitStack())  # released after the connection has closed
        if SQLITE_VFS is None:
            self._connect(self.path)
        else:
            self._connect(f"{pathlib.Path(path).as_uri()}?vfs={SQLITE_VFS}", is_uri=True)
        self._prepare()
        _lock_file(f"{path}-wal", log_lock, create=False)

    def _prepare(self) -> None:
        """Check that it is a checkpoint that we can read, and make its tables if it is new."""
        self.execute("PRAGMA locking_mode = EXCLUSIVE")
        [(application,)] = self.execute("PRAGMA application_id")
        [(version,)] = self.execute("PRAGMA user_version")
        is_new = not application and not version and not self.execute("SELECT 1 FROM sqlite_master")
        if not is_new and (application != _APPLICATION_ID or version < 1):
            raise sqlite3.DatabaseError("file is not a database")
        if version > self.format:
            raise CheckpointError(
                f"{self.path} is in format {version}, from a later gpupool. Upgrade gpupool to resume it"
            )
        if is_new:
            self.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        else:
            self.format = version
        # A commit survives the death of the process at once, and a power cut cannot tear the file.
        self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA synchronous = NORMAL")
        with self.transaction():
            if is_new:
                for statement in self._tables:
                    self.execute(statement)
                self.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self.execute(f"PRAGMA user_version = {self.format}")


def _lock_file(path: str, held_by: contextlib.ExitStack, create: bool) -> None:
    """Raises what SQLite would. Without `create`, a missing file needs no lock."""
    try:
        held_by.callback(FileLock(path, create).release)
    except BlockingIOError:
        raise sqlite3.OperationalError("database is locked") from None
    except OSError as error:
        if create or not isinstance(error, FileNotFoundError):
            raise sqlite3.OperationalError(f"unable to open it: {error.strerror}") from None
