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

Key = tuple[bytes, int]

_APPLICATION = 0x67706F6C
_FORMAT = 1
_PIECE = 64 << 20
_SMALLEST_DATABASE = 512
_TABLES = (
    "CREATE TABLE job (function TEXT NOT NULL, source BLOB NOT NULL)",
    "CREATE TABLE results (input BLOB, occurrence INTEGER, piece INTEGER, data BLOB NOT NULL,"
    " PRIMARY KEY (input, occurrence, piece))",
)
_ADVICE = {
    "locked": "is in use by another run. Wait for that to end, or use another path",
    "not a database": "is not a gpupool checkpoint, and has been left as it is. Use another path",
    "full": "cannot be written: the disk is full. What it holds is whole; free some space and run again",
    "disk I/O": "cannot be written or read: the disk is full, or failing. What it holds is whole",
    "malformed": "is damaged. Restore it from a copy, or delete it to start over",
    "unable to open": "cannot be opened. Check that its folder exists and can be written to",
    "readonly": "cannot be written to",
}


class _Keepsake:
    """In a fork, closing the connection would fold away the log that the parent is writing, so it is never closed."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def close(self) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._connection))


def _close(connection: sqlite3.Connection, pid: int) -> None:
    if pid == forks.pid:
        connection.close()


class Store:
    """It holds the file's lock from opening to closing. Any thread may use it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock = threading.RLock()
        with self._explained():
            if os.path.isfile(path) and 0 < os.path.getsize(path) < _SMALLEST_DATABASE:
                raise sqlite3.DatabaseError("file is not a database")
            self._db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
            self._keepsake = forks.close_in_forks(_Keepsake(self._db))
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
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (application,), (version,) = (
            db.execute(f"PRAGMA {name}").fetchone() for name in ("application_id", "user_version")
        )
        is_new = not application and not version and not db.execute("SELECT 1 FROM sqlite_master").fetchall()
        if not is_new and application != _APPLICATION:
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
                for statement in (
                    *_TABLES,
                    f"PRAGMA application_id = {_APPLICATION}",
                    f"PRAGMA user_version = {_FORMAT}",
                ):
                    db.execute(statement)
        # On disk when it grows, so that a long map's memory stays flat.
        db.execute("CREATE TEMP TABLE seen (input BLOB PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID")

    def job(self) -> tuple[str, bytes] | None:
        with self._explained():
            return next(iter(self._db.execute("SELECT function, source FROM job").fetchall()), None)

    def set_job(self, function: str, source: bytes) -> None:
        with self._explained(), self._transaction():
            self._db.execute("DELETE FROM job")
            self._db.execute("INSERT INTO job VALUES (?, ?)", (function, source))

    def find(self, input: bytes) -> tuple[Key, bool]:
        """The key of this run's next item with that input, and whether its result is stored."""
        with self._explained():
            db = self._db
            db.execute("INSERT INTO seen VALUES (?, 0) ON CONFLICT (input) DO UPDATE SET count = count + 1", (input,))
            key = input, db.execute("SELECT count FROM seen WHERE input = ?", (input,)).fetchall()[0][0]
            query = "SELECT 1 FROM results WHERE input = ? AND occurrence = ? AND piece = 0"
            return key, bool(db.execute(query, key).fetchall())

    def read(self, key: Key) -> bytes:
        with self._explained():
            query = "SELECT data FROM results WHERE input = ? AND occurrence = ? ORDER BY piece"
            return b"".join(data for (data,) in self._db.execute(query, key))

    def write(self, entries: Iterable[tuple[Key, memoryview]]) -> None:
        """All or none."""
        with self._explained(), self._transaction():
            for key, data in entries:
                for piece, start in enumerate(range(0, len(data), _PIECE)):
                    row = *key, piece, data[start : start + _PIECE]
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
    def _explained(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                advice = next((text for phrase, text in _ADVICE.items() if phrase in str(error)), "cannot be used")
                raise CheckpointError(f"the checkpoint {self.path} {advice} ({error})") from None
