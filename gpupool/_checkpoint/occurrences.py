"""Telling a run's equal items apart, so that each keeps a result of its own."""

from collections.abc import Sequence

from gpupool._checkpoint.database import Database

# It holds about a million items. Beyond that they spill to disk, so a long job's memory stays flat.
_CACHE_KIB = 16 << 10


class Occurrences:
    """Counts how often each digest has been met."""

    def __init__(self, path: str) -> None:
        self._db = Database(path)
        self.close = self._db.close
        with self._db.using():
            self._db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            self._db.execute("CREATE TABLE seen (digest INTEGER PRIMARY KEY, count INTEGER NOT NULL)")
            self._db.execute("BEGIN")  # never committed, which would write the pages out

    def count(self, digests: Sequence[bytes]) -> list[int]:
        """For each digest, the number of equal ones before it."""
        # Were two to begin alike, one would count as a repeat. Its key would still be its own.
        numbers = [int.from_bytes(digest[:8], "little", signed=True) for digest in digests]
        with self._db.using():
            counts = dict(self._db.select_in("SELECT digest, count FROM seen WHERE digest IN", numbers))
            occurrences = []
            for number in numbers:
                before = counts.get(number, 0)
                counts[number] = before + 1
                occurrences.append(before)
            self._db.insert_pairs("INSERT OR REPLACE INTO seen VALUES", [one for row in counts.items() for one in row])
        return occurrences
