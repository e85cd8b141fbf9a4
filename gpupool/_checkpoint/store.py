"""One run's use of a checkpoint. Each call takes many items, and costs a few microseconds for each."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpupool._checkpoint import tables, values
from gpupool._checkpoint.history import History
from gpupool._checkpoint.job import Job
from gpupool._checkpoint.keys import ItemDigests
from gpupool._checkpoint.occurrences import Occurrences
from gpupool._errors import CheckpointError, summarise, summarise_with_origin
from gpupool._warnings import warn, warn_without_raising


class Entry(NamedTuple):
    """Where an item's result is, or is to go. It stands for a stored result until that is read."""

    # None if the result is not stored.
    row: int | None
    # None if it cannot be.
    key: tables.Key


class Store:
    """An open checkpoint, which it keeps from all other runs until it is closed.

    One thread at a time calls `find`. Any thread may read, write or close meanwhile.
    """

    def __init__(self, path: str | os.PathLike[str], job: Job) -> None:
        """Make it on the thread that made the call. Raises `CheckpointError` if the file is not this job's to use."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {path!r}")
        self.path = os.path.abspath(path)
        self._has_warned_of_unstored = False
        self._occurrences = Occurrences(self.path)
        self._tables = tables.open_tables(self.path)
        try:
            self._begin(job)
        except BaseException:
            self.close()
            raise

    def _begin(self, job: Job) -> None:
        file = self._tables.file
        with file.transaction():
            if not self._tables.functions():
                self._tables.set_functions(job.names)
            self._refuse_other_functions(job.names)
            self._history = History(file, job.names)
            self._tables.make_index()
            source = self._tables.source() if isinstance(self._tables, tables.Format1) else None
        if source is not None and source != job.format1_source():
            [role] = job.names
            self._history.mark_changed(f"function {role}")
        self._digests = ItemDigests(file.format, job.shared_arguments(file.format))
        self._history.add(job.facts() | self._digests.new_facts())

    def _refuse_other_functions(self, names: dict[str, str]) -> None:
        stored = self._tables.functions()
        if stored != names:
            raise CheckpointError(
                f"the checkpoint {self.path} holds results of another function, {_in_words(stored)}, "
                f"not {_in_words(names)}. Use another path"
            )

    def find(self, items: Iterable[object]) -> list[Entry]:
        """An entry for each item. Give it every item once, in order, since equal items are told apart by that."""
        digests = self._digests.of(items)
        if facts := self._digests.new_facts():
            self._history.add(facts)
        known = [digest for digest in digests if digest is not None]
        keys: list[tables.Key] = list(map(self._tables.key, known, self._occurrences.count(known)))
        rows: dict[Any, int] = {}
        if not self._history.is_empty:
            with self._tables.file.using():
                rows = self._tables.find(keys)
        entries = [tuple.__new__(Entry, (rows.get(key), key)) for key in keys]  # twice as quick as calling the class
        if len(known) < len(digests):
            in_order = iter(entries)
            entries = [Entry(None, None) if digest is None else next(in_order) for digest in digests]
        return entries

    def read(self, entries: Sequence[Entry]) -> list[Any]:
        """The results of entries that have a row. It opens the file again if that has been closed.

        Call it on the user's thread: it warns if they were computed with anything that has changed since.
        """
        places: Sequence[Any] = entries
        for change in self._history.changes([row for row, _ in places]):
            warn(
                f"{change} has changed since the checkpoint {self.path} was written. "
                "The map resumes with the stored results; delete the file to compute them again."
            )
        if not self._tables.file.is_open:
            self._reopen()
        with self._tables.file.using():
            stored = self._tables.read(places)
        found = [data for data in stored if data is not None]
        if len(found) < len(stored):
            raise self._replaced_error()
        try:
            return list(map(values.decode, found))
        except Exception as error:
            raise CheckpointError(
                f"a result in the checkpoint {self.path} cannot be loaded: {summarise_with_origin(error)}. "
                "Define or import what it needs, or delete the file to start over"
            ) from error

    def _reopen(self) -> None:
        reopened = tables.open_tables(self.path)
        with reopened.file.using():
            is_same = reopened.file.format == self._tables.file.format and self._history.is_in(reopened.file)
        if not is_same:
            reopened.file.close()
            raise self._replaced_error()
        self._tables = reopened

    def _replaced_error(self) -> CheckpointError:
        return CheckpointError(f"the checkpoint {self.path} was deleted or replaced before it was read. Run it again")

    def write(self, entries: Sequence[Entry], results: Any) -> None:
        """Store a result for each entry, all or none. Once it returns, they survive the death of the process.

        `results` is a sequence, or a tensor or an array that has a row for each. One that cannot be stored is left
        out, with a warning. After `close` it does nothing.
        """
        keys = [key for _, key in entries]
        is_format1 = self._tables.file.format == 1
        encoded = None if is_format1 or None in keys else values.encode_rows(results)
        if encoded is None:
            keys, encoded = self._encode_each(keys, results, values.encode_format1 if is_format1 else values.encode)
        file = self._tables.file
        with file.using():
            if keys and file.is_open:
                with file.transaction():
                    facts = self._history.save()
                    self._tables.write(keys, encoded)
                self._history.mark_saved(facts)

    def _encode_each(
        self, keys: list[tables.Key], results: Iterable[object], encode: Any
    ) -> tuple[list[tables.Key], list[bytes]]:
        kept = []
        encoded = []
        for key, result in zip(keys, results, strict=True):
            if key is None:
                self._warn_of_unstored(f"its arguments cannot be compared with another run's ({self._digests.failure})")
                continue
            try:
                encoded.append(encode(result))
            except Exception as error:
                self._warn_of_unstored(summarise(error))
            else:
                kept.append(key)
        return kept, encoded

    def _warn_of_unstored(self, reason: str) -> None:
        if not self._has_warned_of_unstored:
            self._has_warned_of_unstored = True
            warn_without_raising(
                f"a result cannot be stored in the checkpoint {self.path}, so another run will compute "
                f"it again: {reason}"
            )

    def close(self) -> None:
        self._tables.file.close()
        self._occurrences.close()


def _in_words(names: dict[str, str]) -> str:
    return " with ".join(name if role == "function" else f"{role}={name}" for role, name in names.items())
