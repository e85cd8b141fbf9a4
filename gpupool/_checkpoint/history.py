"""What each run was computed with, and the warning when a result is reused although some of that has changed.

A fact is a name and a digest, such as "function preprocess", "initializer" or "class train.Config". A run is known by
the row of its first result, and its results end where the next run's begin. So an edit that is undone again does not
hide the results that were computed meanwhile, and gives no warning about the others.
"""

import bisect
import json
import threading
from collections.abc import Iterable

from gpupool._checkpoint.database import CheckpointFile
from gpupool._checkpoint.job import SETTINGS
from gpupool._checkpoint.tables import FACTS

# Stands for the results that the first release stored, which recorded no facts.
_UNRECORDED_RUN = 0


class History:
    """The facts of a file's earlier runs, and of this one. Any thread may use it."""

    def __init__(self, file: CheckpointFile, functions: dict[str, str]) -> None:
        """Call it in a transaction. `functions` has their names by role."""
        self._file = file
        self._functions = functions
        file.execute(f"CREATE TABLE IF NOT EXISTS {FACTS}")
        [(last_row,)] = file.execute("SELECT max(rowid) FROM results")
        self.is_empty = last_row is None
        self._run: int = (last_row or 0) + 1
        self._records = file.execute("SELECT run, name, value FROM facts")
        self._earlier: dict[int, dict[str, str]] = {_UNRECORDED_RUN: {}}
        for run, name, value in self._records:
            self._earlier.setdefault(run, {})[name] = value
        self._runs = sorted(self._earlier)
        self._facts: dict[str, str] = {}
        self._saved: dict[str, str] = {}
        # The runs that have been compared with all of `_facts`, and the facts that a warning has named.
        self._compared: set[int] = set()
        self._reported: set[str] = set()
        self._lock = threading.RLock()

    def is_in(self, file: CheckpointFile) -> bool:
        """Whether a file that has been opened again still has the same earlier runs."""
        return set(self._records) <= set(file.execute("SELECT run, name, value FROM facts"))

    def add(self, facts: dict[str, str]) -> None:
        """Note facts of this run. Classes come late, as the items do."""
        with self._lock:
            # The mapping is replaced, not changed, so that `save` needs no lock.
            self._facts = facts | self._facts
            self._compared.clear()
        if self._file.format == 1 and not self.is_empty:
            self._adopt(facts)

    def mark_changed(self, name: str) -> None:
        """Say that a fact of the results with no record is known to have been different. Call it before `add`."""
        self._earlier[_UNRECORDED_RUN].setdefault(name, "")

    def _adopt(self, facts: dict[str, str]) -> None:
        """Take it that the results with no record were computed as they would be now. Later changes are then seen."""
        known = self._earlier[_UNRECORDED_RUN]
        new = {name: value for name, value in facts.items() if name not in known}
        with self._file.transaction():
            self._insert(_UNRECORDED_RUN, new)
        known.update(new)

    def _insert(self, run: int, facts: dict[str, str]) -> None:
        for name, value in facts.items():
            self._file.execute("INSERT OR REPLACE INTO facts VALUES (?, ?, ?)", (run, name, value))

    def save(self) -> dict[str, str]:
        """Call it in the transaction of each write, and give what it returns to `mark_saved` after the commit."""
        facts = self._facts
        if facts is not self._saved:
            self._insert(self._run, {name: value for name, value in facts.items() if name not in self._saved})
        return facts

    def mark_saved(self, facts: dict[str, str]) -> None:
        self._saved = facts

    def changes(self, rows: Iterable[int]) -> list[str]:
        """In words, what has changed since the results in these rows were computed. Each change is told once."""
        changes = []
        with self._lock:
            runs = {self._runs[bisect.bisect(self._runs, row) - 1] for row in rows}
            for run in sorted(runs - self._compared):
                self._compared.add(run)
                for name, then in self._earlier[run].items():
                    now = self._facts.get(name, then)
                    if now != then and name not in self._reported:
                        self._reported.add(name)
                        changes.append(self._describe(name, then, now))
        return changes

    def _describe(self, name: str, then: str, now: str) -> str:
        kind, _, which = name.partition(" ")
        if kind == "function":
            return f"the source of {self._functions[which]}, or a value that it captures,"
        if kind == "initializer":
            return "the pool's initializer, or one of its initargs,"
        if kind == SETTINGS:
            old, new = json.loads(then), json.loads(now)
            moves = [
                f"{setting} from {old.get(setting, 'its default')} to {new.get(setting, 'its default')}"
                for setting in sorted(old | new)
                if old.get(setting) != new.get(setting)
            ]
            return f"one of the modes and settings ({', '.join(moves)})"
        return which if kind == "value" else f"an argument's {kind}, {which},"
