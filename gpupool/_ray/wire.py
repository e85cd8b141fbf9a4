"""What passes between a caller and a host. Large buffers go beside the messages, as objects in Ray's store."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from gpupool._launch.process import ExitStatus
from gpupool._protocol.messages import Outcome
from gpupool._protocol.payloads import PICKLE, BlockId, InBlock, Payload

# Raise it with any change to these types or to the messages, so that another version on a node is an error.
PROTOCOL = 3

# A module that a worker wants: a number for the answer, its name, and its package's folders.
Question = tuple[int, str, list[str] | None]


class RemoteBuffer(NamedTuple):
    """What the caller would have attached as a segment."""

    id: int
    reference: Any
    # For a snapshot from `share`: what all workers know it by, and its size.
    snapshot: tuple[str, int] | None


class Delivery(NamedTuple):
    # Ray may run an actor's calls in any order.
    number: int
    cargo: list[RemoteBuffer]
    tickets: list[int]
    messages: bytes


class Report(NamedTuple):
    messages: bytes
    # How many large buffers go with them. Each one's place is (0, its index).
    buffers: int
    # How many deliveries have reached the worker.
    deliveries: int
    pid: int | None
    # The host's clock, and the worker's board.
    now: float
    started: int
    since: float
    dumps: str
    questions: list[Question]
    exit_status: ExitStatus | None
    startup_error: tuple[str, str] | None


def _throw(error: BaseException) -> NoReturn:
    raise error


class _Failure:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _throw, (self._error,)


def failure(error: Exception) -> Payload:
    """In the place of a value that could not be moved. Loading it raises, which fails its task and no other."""
    plain = (MemoryError if isinstance(error, MemoryError) else OSError)(str(error))
    return Payload(PICKLE, pickle.dumps(_Failure(plain)))


def with_blocks_moved(outcomes: list[Outcome], move: Callable[[BlockId, int], BlockId]) -> list[Outcome]:
    def moved(payload: Payload) -> Payload:
        if not any(type(buffer) is InBlock for buffer in payload.buffers):
            return payload
        try:
            buffers = [
                buffer._replace(block=move(buffer.block, buffer.nbytes)) if type(buffer) is InBlock else buffer
                for buffer in payload.buffers
            ]
        except MemoryError as error:
            return failure(error)
        return payload._replace(buffers=tuple(buffers))

    return [(moved(payload), traceback) for payload, traceback in outcomes]
