"""A checkpoint's file: an SQLite database, in format 1.

    PRAGMA application_id   0x67706F6C         PRAGMA user_version   1
    job(function, source)                      one row: the function's name, and a digest of its code and captures
    results(input, occurrence, piece, data)    `torch.save` of one result, in pieces that SQLite can hold

`input` is a digest of an item's arguments. Equal items are told apart by `occurrence`, counted from 0.
"""

import contextlib
import ctypes
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator

from gpupool._errors import CheckpointError
from gpupool._os import forks

# A result's `input` and `occurrence`.
Key = tuple[bytes, int]

_APPLICATION_ID = 0x67706F6C
_FORMAT = 1
_PIECE_BYTES = 64 << 20
_SMALLEST_DATABASE = 512
_TABLES = (
    "CREATE TABLE job (function TEXT NOT NULL, source BLOB NOT NULL)",
    "CREATE TABLE results (input BLOB, occurrence INTEGER, piece INTEGER, data BLOB NOT NULL,"
    " PRIMARY KEY (input, occurrence, piece))",
)
# By a phrase of SQLite's error.
_ADVICE = {
    "locked": "is in use by another run. Wait for that to end, or use another path",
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


def _close(connection: sqlite3.Connection, pid: int) -> None:
    if pid == forks.pid:
        connection.close()


class CheckpointFile:
    """An open checkpoint database. It holds the file's lock from opening to closing. Any thread may use it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock = threading.RLock()
        with self._using_database():
            if os.path.isfile(path) and 0 < os.path.getsize(path) < _SMALLEST_DATABASE:
                raise sqlite3.DatabaseError("file is not a database")
            self._db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
            self._leak_in_forks = forks.close_in_forks(_LeakInForks(self._db))
            self._close = weakref.finalize(self, _close, self._db, forks.pid)
            try:
                self._prepare()
            except BaseException:
                self._close()
                raise

    @property
    def is_open(self) -> bool:
        return self._close.alive

    def _prepare(self) -> None:
        """Lock the file, check that it is a checkpoint that we can read, and make its tables if it is new."""
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (application,) = db.execute("PRAGMA application_id").fetchone()
        (version,) = db.execute("PRAGMA user_version").fetchone()
        is_new = not application and not version and not db.execute("SELECT 1 FROM sqlite_master").fetchall()
        if not is_new and application != _APPLICATION_ID:
            raise sqlite3.DatabaseError("file is not a database")
        if version > _FORMAT:
            raise CheckpointError(
                f"{self.path} is in format {version}, from a later gpupool. Upgrade gpupool to resume it"
            )
        # A commit survives the death of the process at once, and a power cut cannot tear the file.
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        with self._transaction():
            if is_new:
                for statement in _TABLES:
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {_FORMAT}")
        # The last `occurrence` of each input in this run. It spills to disk, so a long map's memory stays flat.
        db.execute("CREATE TEMP TABLE seen (input BLOB PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID")

    def job(self) -> tuple[str, bytes] | None:
        """The name and digest of the function whose results these are, or None in a new file."""
        with self._using_database():
            return next(iter(self._db.execute("SELECT function, source FROM job").fetchall()), None)

    def set_job(self, function: str, source: bytes) -> None:
        with self._using_database(), self._transaction():
            self._db.execute("DELETE FROM job")
            self._db.execute("INSERT INTO job VALUES (?, ?)", (function, source))

    def find(self, input: bytes) -> tuple[Key, bool]:
        """The key of this run's next item with that input, and whether its result is stored."""
        with self._using_database():
            db = self._db
            db.execute("INSERT INTO seen VALUES (?, 0) ON CONFLICT (input) DO UPDATE SET count = count + 1", (input,))
            [(occurrence,)] = db.execute("SELECT count FROM seen WHERE input = ?", (input,)).fetchall()
            key = input, occurrence
            query = "SELECT 1 FROM results WHERE input = ? AND occurrence = ? AND piece = 0"
            return key, bool(db.execute(query, key).fetchall())

    def read(self, key: Key) -> bytes:
        with self._using_database():
            query = "SELECT data FROM results WHERE input = ? AND occurrence = ? ORDER BY piece"
            return b"".join(data for (data,) in self._db.execute(query, key))

    def write(self, entries: Iterable[tuple[Key, memoryview]]) -> None:
        """Store all of these results, or none."""
        with self._using_database(), self._transaction():
            for key, data in entries:
                for piece, start in enumerate(range(0, len(data), _PIECE_BYTES)):
                    row = *key, piece, data[start : start + _PIECE_BYTES]
                    self._db.execute("INSERT INTO results VALUES (?, ?, ?, ?)", row)

    def close(self) -> None:
        with self._lock:
            self._close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    @contextlib.contextmanager
    def _using_database(self) -> Iterator[None]:
        """Keep other threads out, and turn SQLite's errors into a `CheckpointError` that says what to do."""
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                advice = next((text for phrase, text in _ADVICE.items() if phrase in str(error)), "cannot be used")
                raise CheckpointError(f"the checkpoint {self.path} {advice} ({error})") from None
