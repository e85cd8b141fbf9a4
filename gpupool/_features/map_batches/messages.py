"""What a GPU worker reports of a lane. Each report is the result of a task, or goes by itself in a `News` message.

A position is an item's place in its piece or its batch. The caller numbers pieces, and the worker batches.
"""

from typing import NamedTuple

from gpupool._serialize.sealed import Sealed


class Failure(NamedTuple):
    """The user's code raised, for these items together."""

    positions: list[int]
    stage: str
    error: Sealed
    traceback: str


class BatchHeader(NamedTuple):
    id: int
    positions: list[int]
    # See `Sealed.classes`.
    classes: frozenset[str]


class Prepared(NamedTuple):
    """A piece has been made into batches. Items from position `done` on were left, to save time or memory."""

    piece: int
    done: int
    batches: list[BatchHeader]
    failures: list[Failure]
    nbytes: int
    seconds: float


class Ran(NamedTuple):
    """`fn` has had a batch."""

    seconds: float
    # A form and its columns. None if they have gone on to `postprocess`.
    output: object = None
    # If the batch has to be made again: it ran out of memory, or CPU workers need more classes for its output.
    out_of_memory: Failure | None = None
    missing_classes: frozenset[str] = frozenset()


class Finished(NamedTuple):
    """A batch has been through `postprocess`. There is a result for each position, which is None for a failure."""

    batch: int
    results: Sealed
    failures: list[Failure]
    seconds: float


class Lost(NamedTuple):
    """A CPU worker's whole task failed: for a piece in PREPROCESS, and for a batch in POSTPROCESS."""

    stage: str
    id: int
    error: BaseException
    traceback: str
    # The item that it was at, if that is known.
    position: int | None


Report = Prepared | Finished | Lost
