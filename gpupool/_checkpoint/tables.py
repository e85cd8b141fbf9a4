"""The tables of each format, as docs/reference/checkpoints.md describes them. They hold bytes, whatever those mean.

Both classes have the same methods, which are called inside their file's `using` or `transaction`.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from gpupool._checkpoint.database import CheckpointFile

# What a result is stored under: bytes in format 2, and a digest with its occurrence in format 1.
Key = Any
# The number of a result's row, which grows with each write, and its key.
Place = tuple[int, Key]
# A longer result takes several rows.
PIECE_BYTES = 64 << 20

FACTS = "facts (run INTEGER, name TEXT, value TEXT NOT NULL, PRIMARY KEY (run, name)) WITHOUT ROWID"
_NEWEST_FORMAT = 2
_NEWEST_TABLES = (
    "CREATE TABLE job (role TEXT NOT NULL, function TEXT NOT NULL)",
    "CREATE TABLE results (id INTEGER PRIMARY KEY, key BLOB, data BLOB NOT NULL)",
    f"CREATE TABLE {FACTS}",
)
_INDEX_CACHE_KIB = 16 << 10


def open_tables(path: str) -> "Format1 | Format2":
    file = CheckpointFile(path, _NEWEST_FORMAT, _NEWEST_TABLES)
    return Format1(file) if file.format == 1 else Format2(file)


def _pieces(data: bytes) -> list[memoryview]:
    """The last is short, and may be empty."""
    return [memoryview(data)[start : start + PIECE_BYTES] for start in range(0, len(data) + 1, PIECE_BYTES)]


class Format2:
    """Results are only appended.

    The file has no index of their keys, of which a write would touch a page for each result. A run makes its own, in
    a temporary file.
    """

    def __init__(self, file: CheckpointFile) -> None:
        self.file = file

    def functions(self) -> dict[str, str]:
        """By role, the names of the functions whose results these are. Empty in a new file."""
        return dict(self.file.execute("SELECT role, function FROM job"))

    def set_functions(self, names: dict[str, str]) -> None:
        self.file.insert_pairs("INSERT INTO job VALUES", [one for row in names.items() for one in row])

    def key(self, digest: bytes, occurrence: int) -> bytes:
        if occurrence:
            digest = hashlib.sha256(b"%b %d" % (digest, occurrence)).digest()
        return digest[:16]

    def make_index(self) -> None:
        """Call once, before `find` and `write`."""
        execute = self.file.execute
        execute("CREATE TEMP TABLE stored (key BLOB PRIMARY KEY, id INTEGER NOT NULL) WITHOUT ROWID")
        execute(f"PRAGMA temp.cache_size = -{_INDEX_CACHE_KIB}")
        execute("INSERT OR IGNORE INTO stored SELECT key, id FROM results WHERE key IS NOT NULL ORDER BY key")

    def find(self, keys: Sequence[bytes]) -> dict[bytes, int]:
        """The row of each of these results that an earlier run has stored."""
        return dict(self.file.select_in("SELECT key, id FROM stored WHERE key IN", keys))

    def read(self, places: Sequence[Place]) -> list[bytes | None]:
        """None for a result that is not there: the file has been replaced since it was found."""
        rows = self.file.select_in("SELECT id, key, data FROM results WHERE id IN", [row for row, _ in places])
        found = {key: data if len(data) < PIECE_BYTES else self._join(row, data) for row, key, data in rows}
        return [found.get(key) for _, key in places]

    def _join(self, row: int, first: bytes) -> bytes:
        pieces = [first]
        while len(pieces[-1]) == PIECE_BYTES:
            [(piece,)] = self.file.execute("SELECT data FROM results WHERE id = ?", (row + len(pieces),))
            pieces.append(piece)
        return b"".join(pieces)

    def write(self, keys: Sequence[bytes], results: Sequence[bytes]) -> None:
        insert = "INSERT INTO results (key, data) VALUES"
        flat: list[object] = []
        for key, data in zip(keys, results, strict=True):
            if len(data) < PIECE_BYTES:
                flat += key, data
            else:
                for number, piece in enumerate(_pieces(data)):  # one at a time, since SQLite copies what it is given
                    self.file.insert_pairs(insert, [None if number else key, piece])
        self.file.insert_pairs(insert, flat)


class Format1:
    """A file in format 1 stays in it, so the release that wrote it can still resume it."""

    def __init__(self, file: CheckpointFile) -> None:
        self.file = file

    def functions(self) -> dict[str, str]:
        return dict(self.file.execute("SELECT 'function', function FROM job"))

    def source(self) -> bytes:
        """Format 1's digest of the function, as it was in the first run."""
        source: bytes = self.file.execute("SELECT source FROM job")[0][0]
        return source

    def set_functions(self, names: dict[str, str]) -> None:
        """For a file whose first run was killed as it began."""
        self.file.execute("INSERT INTO job VALUES (?, '')", (", ".join(names.values()),))

    def key(self, digest: bytes, occurrence: int) -> tuple[bytes, int]:
        return digest, occurrence

    def make_index(self) -> None:
        """The file has one."""

    def find(self, keys: Sequence[Key]) -> dict[Key, int]:
        query = "SELECT rowid FROM results WHERE input = ? AND occurrence = ? AND piece = 0"
        return {key: row for key in keys for (row,) in self.file.execute(query, key)}

    def read(self, places: Sequence[Place]) -> list[bytes | None]:
        query = "SELECT data FROM results WHERE input = ? AND occurrence = ? ORDER BY piece"
        return [b"".join(data for (data,) in self.file.execute(query, key)) or None for _, key in places]

    def write(self, keys: Sequence[Key], results: Sequence[bytes]) -> None:
        for key, data in zip(keys, results, strict=True):
            for number, piece in enumerate(_pieces(data)):
                self.file.execute("INSERT INTO results VALUES (?, ?, ?, ?)", (*key, number, piece))
