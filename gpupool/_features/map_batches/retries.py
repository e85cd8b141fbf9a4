"""Deciding, without I/O, whom a failure belongs to, and what is done again."""

import collections
import contextlib
import copy
import math
import reprlib
from collections.abc import Iterable
from typing import NamedTuple

from gpupool._errors import (
    RemoteTraceback,
    TaskTimeoutError,
    WorkerCrashedError,
    WrongRows,
    is_out_of_memory,
    summarise,
)
from gpupool._features.map_batches.pieces import Piece

# An error is looked for in this many parts at once, since each round waits for its turn in the CPU workers.
_PARTS = 8
# This many batches that fail, though each of their rows passes alone, are no accident.
_BATCHES_WORTH_A_WARNING = 3
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200


class BatchesFail(NamedTuple):
    """A warning, for the reader to word and give."""

    stage: str
    error: BaseException

    def text(self) -> str:
        return (
            f"{self.stage} fails for batches whose rows it accepts one at a time, so map_batches runs those alone, "
            f"which is slow. Make it work on several rows. It raised {summarise(self.error)}"
        )


class Retries:
    """One call's policy. It remembers each item that a worker has been lost or timed out on."""

    def __init__(self, retries: int, are_indices: bool) -> None:
        self._retries = retries
        self._are_indices = are_indices
        self._strikes: collections.Counter[int] = collections.Counter()
        # For each item of a failed batch that is being tried alone: those of its batch that have yet to pass.
        self.suspects: dict[int, set[int]] = {}
        self._latest_failure: BatchesFail | None = None
        self._batches_cleared = 0

    def after(self, piece: Piece, stage: str, error: BaseException, is_batch: bool) -> list[Piece] | None:
        """What to do again once all of `piece` has failed together. None if the error is final for its items."""
        if isinstance(error, WrongRows):
            return None
        count = len(piece)
        if count == 1:
            return [piece] if self._may_try_again(piece.indices[0], error) else None
        if not is_batch:
            return piece.split(math.ceil(count / _PARTS))
        # Its rows can be prepared together again, and run apart.
        if isinstance(error, WorkerCrashedError | TaskTimeoutError):  # each round would cost the same again
            size = 1
        else:
            size = math.ceil(count / (2 if is_out_of_memory(error) else _PARTS))
            if size == 1 and not is_out_of_memory(error):
                batch = set(piece.indices)
                self.suspects |= dict.fromkeys(batch, batch)
                self._latest_failure = BatchesFail(stage, error)
        return [Piece(piece.indices, piece.items, size)]

    def passed(self, indices: Iterable[int]) -> BatchesFail | None:
        """These items have results. Returns a warning, once, if it is batches that fail and not items."""
        before = self._batches_cleared
        for index in indices:
            if others := self.suspects.pop(index, None):
                others.remove(index)
                self._batches_cleared += not others
        return self._latest_failure if before < _BATCHES_WORTH_A_WARNING <= self._batches_cleared else None

    def _may_try_again(self, index: int, error: BaseException) -> bool:
        if isinstance(error, WorkerCrashedError):
            allowed = self._retries + 1  # the worker may have been killed for no fault of this item's
        elif isinstance(error, TaskTimeoutError) or is_out_of_memory(error):
            allowed = self._retries
        else:
            return False
        self._strikes[index] += 1
        return self._strikes[index] <= allowed

    def forget(self, piece: Piece) -> None:
        """Its items have failed for good."""
        for index in piece.indices:
            self._strikes.pop(index, None)
            self.suspects.pop(index, None)

    def named(self, piece: Piece, stage: str, error: BaseException, traceback: str | None) -> dict[int, BaseException]:
        """By index, each item's own error, which names it and the stage. It runs the user's code, on any thread.

        With no `traceback`, the error's cause has it.
        """
        traceback = str(error.__cause__ or "") if traceback is None else traceback
        errors = {}
        for index, item in zip(piece.indices, piece.items, strict=True):
            own = errors[index] = error if len(piece) == 1 else copy.copy(error)
            where = f"in {stage}, for item {index}"
            with contextlib.suppress(Exception):  # the user's own methods may do anything
                where += " of the dataset" if self._are_indices else f": {_short.repr(item)}"
            with contextlib.suppress(Exception):
                object.__setattr__(own, "__notes__", [*getattr(own, "__notes__", ()), f"It failed {where}"])
                object.__setattr__(own, "__cause__", RemoteTraceback(f"{where}\n{traceback}".rstrip()))
        return errors
