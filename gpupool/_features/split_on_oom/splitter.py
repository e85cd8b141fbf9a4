"""Running one call of a decorated function: whole if it fits, and otherwise in pieces.

Where more than one cut may be meant, each is put to the test in turn. If it cuts only rows, then a row gives the same
result alone as it did among others, and the first cut to pass that is taken. A function that is random passes with
none. Its cut is the one that it can run with at all, and if there are two such, the out-of-memory is raised.
"""

import dataclasses
import enum
import gc
import itertools
import math
import re
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gpupool._errors import is_out_of_memory, summarise
from gpupool._features.split_on_oom import cuts, names, outputs
from gpupool._features.split_on_oom.containers import FEW, arrays_in
from gpupool._features.split_on_oom.cuts import Arguments, Cut
from gpupool._features.split_on_oom.limit import Limit
from gpupool._warnings import warn

_PIECES_TO_TEST = 4
# What Python says when a function takes a list apart, and the list has too few members.
_TOO_FEW_MEMBERS = re.compile(r"not enough values to unpack|index out of range|missing \d+ required positional")
_ONE_ROW = "one row does not fit"
_ADVICE = "Name the arguments that are rows with split_on_oom(rows=...)."
_WRITE_WARNING = (
    "a function under split_on_oom wrote to its arguments and then ran out of memory. It now runs again on the rows "
    "that it has changed, so a write like x /= 255 is made twice. Write x = x / 255, or work on a .clone()."
)


class Verdict(enum.IntEnum):
    """What came of a cut, from the worst. Only the last three have a result."""

    RAISED = enum.auto()  # The function would not take the first piece.
    FAILED = enum.auto()  # One row does not fit, a later piece raised, or the results cannot be joined.
    DIFFERS = enum.auto()  # A row gives another result alone.
    UNTESTED = enum.auto()  # Every piece was one row.
    PASSED = enum.auto()


@dataclasses.dataclass
class Memory:
    """What a call learnt about a cut."""

    limit: Limit
    # Whether later calls may use it without a test.
    is_trusted: bool = False


@dataclasses.dataclass
class Trial:
    """One run of the batch with one cut."""

    cut: Cut
    memory: Memory
    verdict: Verdict = Verdict.FAILED
    reason: str = ""
    result: Any = None
    error: Exception | None = None


# By a function's identity, and then by `Cut.key`. It is kept here because a function that travels by value is rebuilt
# for each call.
_memories: dict[str, dict[tuple[Any, ...], Memory]] = {}
# The identities of the functions that have had the warning.
_warned: set[str] = set()


class _DoesNotFit(Exception):
    """The function ran out of memory. This stands for that error, and holds none of its frames."""


class Splitter:
    """One call of a decorated function, with its arguments by name."""

    def __init__(
        self,
        function: Callable[..., Any],
        identity: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        declared: tuple[names.Path, ...] | None,
    ) -> None:
        self._function = function
        self._identity = identity
        self._positional = names.of_positions(function, len(args))
        if not kwargs.keys().isdisjoint(self._positional):  # the function's to accept or refuse
            self._positional = [str(position) for position in range(len(args))]
        self._arguments: Arguments = dict(zip(self._positional, args, strict=True)) | kwargs
        self._named = None if declared is None else cuts.named(self._arguments, declared)
        # Those whose writes torch counts.
        self._tensors = [
            array
            for array in arrays_in(self._arguments)
            if isinstance(array, torch.Tensor) and not array.is_inference()
        ]
        # The first that this call met.
        self._out_of_memory: Exception | None = None

    def run(self) -> Any:
        try:
            return self._run()
        finally:
            self._out_of_memory = None  # once it is raised, its frames hold this object

    def _run(self) -> Any:
        remembered = self._remembered()
        if remembered is not None and (trial := self._run_as_before(*remembered)) is not None:
            return trial.result
        try:
            return self._call(self._arguments)
        except _DoesNotFit:
            pass
        trial = self._choose()
        _memories.setdefault(self._identity, {})[trial.cut.key] = trial.memory
        return trial.result

    def _candidates(self) -> Iterable[Cut]:
        return cuts.candidates(self._arguments) if self._named is None else [self._named]

    def _remembered(self) -> tuple[Cut, Memory] | None:
        memories = _memories.get(self._identity)
        if memories:
            for cut in self._candidates():
                if cut.key in memories:
                    return cut, memories[cut.key]
        return None

    def _run_as_before(self, cut: Cut, memory: Memory) -> Trial | None:
        """Start at the size that fitted. Returns None if this call turns out to be of another kind."""
        if cut.length == 0:
            return None
        trial = self._try(cut, memory, is_tested=not memory.is_trusted)
        if trial.verdict is Verdict.PASSED:
            return trial
        was_whole = cut.length <= memory.limit.size
        if trial.error is not None and (was_whole or trial.verdict is Verdict.FAILED):
            raise trial.error
        if trial.reason == _ONE_ROW and cut.length > 1:
            raise self._refusal([trial])
        return None

    def _choose(self) -> Trial:
        """The whole has run out of memory. Find the cut to use, and run the batch with it."""
        candidates = list(self._candidates())
        trials: list[Trial] = []
        for cut in candidates:
            if any(trial.reason == _ONE_ROW and cut.paths < trial.cut.paths for trial in trials):
                continue  # it would need more memory still
            limit = Limit(cut.length)
            limit.ran_out(cut.length)
            is_tested = bool(trials) or (len(candidates) > 1 and cut.is_doubtful())
            if cut.length <= 1:
                trial = Trial(cut, Memory(limit), reason=_ONE_ROW)
            else:
                trial = self._try(cut, Memory(limit, is_trusted=not is_tested), is_tested=is_tested)
            if trial.verdict is Verdict.PASSED:
                return trial
            if trial.verdict is Verdict.FAILED and trial.error is not None and all(map(_is_ruled_out, trials)):
                raise trial.error  # the function took the first piece, so the fault is in these rows
            trials.append(trial)
            if len(trials) == 1 and trial.verdict is Verdict.UNTESTED and cut.length > FEW and cut.may_be_fields():
                break  # a long list is not fields, so its members are not cut just to see
        chosen = _by_elimination(trials)
        if chosen is None:
            raise self._refusal(trials)
        chosen.memory.is_trusted = True
        return chosen

    def _try(self, cut: Cut, memory: Memory, *, is_tested: bool) -> Trial:
        trial = Trial(cut, memory)
        pieces: list[Any] = []
        counts: list[int] = []
        like = {type(column.value) for column in cut.columns}
        try:
            self._run_pieces(cut, memory.limit, pieces, counts, like, copies=is_tested)
            join = outputs.joiner(pieces, counts, like) if len(pieces) > 1 else pieces.pop
        except _DoesNotFit:
            trial.reason = _ONE_ROW
            return trial
        except outputs.CannotJoin as error:
            trial.reason = str(error)
            return trial
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            verdict = Verdict.FAILED if pieces else Verdict.RAISED
            return Trial(cut, memory, verdict, f"the function raised {summarise(error)}", error=error)
        trial.result = join()
        trial.verdict = Verdict.PASSED
        if is_tested and len(counts) > 1:
            pieces.clear()
            self._test(trial, counts)
        return trial

    def _run_pieces(
        self, cut: Cut, limit: Limit, pieces: list[Any], counts: list[int], like: set[type], *, copies: bool
    ) -> None:
        """Add each piece's result to `pieces`, and its number of rows to `counts`."""
        start = 0
        vary = False
        while start < cut.length:
            count = min(limit.size, cut.length - start)
            if vary and len(counts) == 1 and count == counts[0] > 1:
                count //= 2  # a dimension that only happened to equal the first piece's length will not equal this
            try:
                if count == cut.length:
                    piece = self._call(self._arguments)
                else:
                    piece = self._call(cut.take(self._arguments, start, start + count, copies=copies))
            except _DoesNotFit:
                if count == 1:
                    raise
                limit.ran_out(count)
                continue
            limit.fitted(count)
            if not pieces and count < cut.length:
                outputs.joiner([piece], [count], like)  # fail before the other pieces are computed
                vary = count in cut.other_dimensions() or outputs.may_match_by_chance(piece, count)
            pieces.append(piece)
            counts.append(count)
            start += count

    def _test(self, trial: Trial, counts: list[int]) -> None:
        """Run some rows alone, spread over those that ran among others, and give the trial its verdict."""
        ends = itertools.accumulate(counts)
        spans = [range(end - count, end) for end, count in zip(ends, counts, strict=True) if count > 1]
        if not spans:
            trial.verdict = Verdict.UNTESTED
            trial.reason = "only one row fits, which cannot be tested"
            return
        # The ends of pieces are where a cut through time shows most.
        sample = spans[:: math.ceil(len(spans) / _PIECES_TO_TEST)]
        indexes = [index for span in sample for index in (span[0], span[-1])]
        for index in indexes:
            try:
                alone = self._call(trial.cut.take(self._arguments, index, index + 1, copies=True))
            except Exception as error:
                trial.verdict = Verdict.DIFFERS
                trial.reason = f"row {index} alone raised {summarise(error)}"
                return
            if not outputs.has_row(trial.result, index, alone):
                trial.verdict = Verdict.DIFFERS
                trial.reason = f"row {index} gives another result alone than among others"
                return
        # Rows that are all alike, as in a warm-up with zeros, would pass with any cut.
        trial.memory.is_trusted = not all(outputs.has_row(trial.result, index, alone) for index in indexes)

    def _call(self, arguments: Arguments) -> Any:
        kwargs = dict(arguments)
        args = [kwargs.pop(name) for name in self._positional]
        versions = self._versions()
        try:
            return self._function(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, MemoryError) and not is_out_of_memory(error):
                raise
            # Its frames hold the memory that we need.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            if self._out_of_memory is None:
                self._out_of_memory = error
        gc.collect()  # outside the handler, which holds the error
        if self._identity not in _warned and self._versions() != versions:
            _warned.add(self._identity)
            warn(_WRITE_WARNING)
        raise _DoesNotFit

    def _versions(self) -> list[int]:
        return [tensor._version for tensor in self._tensors]

    def _refusal(self, trials: list[Trial]) -> Exception:
        """The error for a call that no cut will do for, with a note on what came of each."""
        assert self._out_of_memory is not None
        lines = [f"Cutting {trial.cut}: {trial.reason}." for trial in trials[:FEW]]
        if not trials:
            lines = ["No argument is a tensor, array, list, tuple, DataFrame or Arrow table, or holds one."]
        if len(trials) > 1:
            lines.append(_ADVICE)
        # The function's own error may be about a bad row, and no fault of the cut.
        own = next((trial.error for trial in trials if not _lacks_members(trial)), None)
        error = self._out_of_memory if own is None else own
        note = "\n".join(["The batch ran out of memory, and split_on_oom could not split it.", *lines])
        error.__notes__ = [*getattr(error, "__notes__", ()), note]
        return error


def _by_elimination(trials: list[Trial]) -> Trial | None:
    """Where no cut has passed: the likeliest that the function takes, unless another did as well with other results."""
    standing = list(itertools.dropwhile(_is_ruled_out, trials))
    if not standing or standing[0].verdict <= Verdict.FAILED:
        return None
    first = standing[0]
    rivals = [trial for trial in standing[1:] if trial.verdict >= first.verdict]
    return first if all(outputs.is_close(first.result, rival.result) for rival in rivals) else None


def _lacks_members(trial: Trial) -> bool:
    """Whether the function took apart a list that had been cut, which shows that the list is fields."""
    return trial.verdict is Verdict.RAISED and trial.cut.may_be_fields() and bool(_TOO_FEW_MEMBERS.search(trial.reason))


def _is_ruled_out(trial: Trial) -> bool:
    """Any other error from a list may be one bad clip's, and is no reason to cut the clips in time."""
    return _lacks_members(trial) if trial.cut.may_be_fields() else trial.verdict is Verdict.RAISED
