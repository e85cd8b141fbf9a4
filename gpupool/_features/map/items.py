"""Where a map's arguments come from: sequences, iterators, and values that every item shares."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, TypeGuard

import numpy as np
import torch

from gpupool._internals import of_torch
from gpupool._serialize.encode import ATOMS

Arguments = tuple[Any, ...]
_ONLY_DATA = ATOMS | {torch.Tensor}


def _as_sequence(iterable: Any) -> Any:
    """Something that can be indexed later and gives what iterating would give now, or None."""
    if type(iterable) is list:
        return iterable.copy()
    if type(iterable) in (tuple, range) or (isinstance(iterable, np.ndarray) and iterable.ndim):
        return iterable
    if isinstance(iterable, torch.Tensor) and iterable.ndim:
        return iterable.detach()
    return None


def _finish_side_streams() -> None:
    """Wait for this thread's CUDA streams, because another thread will read the items, on the default stream."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        for index in filter(of_torch.has_context, range(torch.cuda.device_count())):  # asking would make one
            stream = torch.cuda.current_stream(index)
            if stream.cuda_stream:  # the default stream's handle is 0
                stream.synchronize()


def _has_length(iterable: Any) -> TypeGuard[Sized]:
    try:
        return len(iterable) >= 0
    except Exception:  # a `DataLoader` has the method, and may not have the answer
        return False


class Items:
    """The arguments of each of a map's calls: its iterables, zipped. An `itertools.repeat` is kept apart."""

    def __init__(self, iterables: Sequence[Iterable[Any]]) -> None:
        # By position: the value of each `itertools.repeat`. It is sent once, so the rows leave it out.
        self.constants: dict[int, object] = {}
        # Bounds on the number of items. With no iterables there are none.
        limits = [] if iterables else [0]
        columns = []
        for position, iterable in enumerate(iterables):
            if type(iterable) is itertools.repeat:
                if (left := operator.length_hint(iterable, -1)) >= 0:
                    limits.append(left)
                self.constants[position] = next(iterable, None)
            else:
                columns.append(iterable)
        sequences = [_as_sequence(column) for column in columns]
        self.sequences = sequences
        # The number of items, if all come from sequences, which any thread can read later.
        self.count: int | None = None
        if all(sequence is not None for sequence in sequences):
            self.count = min([*limits, *map(len, sequences)], default=None)
            _finish_side_streams()
        sizes = [len(column) for column in columns if _has_length(column)]
        # What a progress bar shows until the items have run out.
        self.likely_count = min([*limits, *sizes], default=None)
        rows: Iterator[Arguments] = itertools.repeat(())
        if columns:
            sources = [
                column if sequence is None else _rows(sequence)
                for column, sequence in zip(columns, sequences, strict=True)
            ]
            rows = zip(*sources, strict=False)
        self._rows = itertools.islice(rows, min(limits)) if limits else rows

    def objects(self) -> Iterator[object]:
        """The members of its sequences, unless those are only data."""
        for sequence in self.sequences:
            if isinstance(sequence, np.ndarray):
                if sequence.dtype == object:
                    yield from sequence.flat
            elif isinstance(sequence, list | tuple) and not _ONLY_DATA.issuperset(map(type, sequence)):
                yield from sequence

    def end_at_error(self, keep: Callable[[Exception], None]) -> None:
        """Have an iterable's error end the items, even within a chunk, and go to `keep`. Call it before `chunks`."""
        self._rows = _until_error(self._rows, keep)

    def chunks(self, size: int) -> Iterator[Iterable[Arguments]]:
        """Groups of `size` items. Each reads an item only when asked, so an iterator may refill one buffer."""
        if size == 1:
            return zip(self._rows)
        return (itertools.chain([first], itertools.islice(self._rows, size - 1)) for first in self._rows)


def _until_error(rows: Iterator[Arguments], keep: Callable[[Exception], None]) -> Iterator[Arguments]:
    try:
        yield from rows
    except Exception as error:
        keep(error)


def _rows(sequence: Any) -> Iterator[Any]:
    if isinstance(sequence, torch.Tensor):  # iterating over it would make all of its rows at once
        return map(sequence.__getitem__, range(len(sequence)))
    rows: Iterator[Any] = iter(sequence)
    return rows
