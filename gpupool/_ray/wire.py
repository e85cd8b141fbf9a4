"""What passes between a caller and an actor. Large buffers go beside the messages, as objects in Ray's store."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from gpupool._launch.process import ExitStatus
from gpupool._protocol.messages import Outcome
from gpupool._protocol.payloads import PICKLE, BlockId, InBlock, Payload
from gpupool._protocol.wire_format import message

# Raise it with any change to these types or to the messages, so that another version on a node is an error.
PROTOCOL = 6


class ModuleRequest(NamedTuple):
    """A worker is importing this module, and waits to hear whether the caller has it."""

    # For the answer to quote.
    number: int
    name: str
    # Its package's `__path__`.
    folders: list[str] | None


@message
class HoldOutput(NamedTuple):
    """To a node, among a worker's messages. See `StatusPage.holds_output`."""

    is_on: bool


class SharedData(NamedTuple):
    """A segment that `share` made, as read-only."""

    # What all of a node's actors know it by.
    name: str
    size: int


class RemoteBuffer(NamedTuple):
    """What the caller would have attached as a segment on one machine: here, an object in Ray's store."""

    # The segment's id in the caller's payloads.
    id: int
    # Ray's `ObjectRef`.
    reference: Any
    shared: SharedData | None


class Delivery(NamedTuple):
    """From the caller: all that one flush of its channel has for a worker."""

    # Deliveries count up from 0, since Ray may run an actor's calls in any order.
    number: int
    buffers: list[RemoteBuffer]
    # To be issued to the worker.
    tickets: list[int]
    # A pickled list.
    messages: bytes


class Report(NamedTuple):
    """To the caller: all that has become of a worker since the last report."""

    # A pickled list, or empty.
    messages: bytes
    # How many large buffers go beside them, as a list of arrays. In a payload, each one's block is (0, its index).
    buffer_count: int
    # How many deliveries have reached the worker.
    deliveries: int
    pid: int | None
    # The actor's clock, and two fields of the worker's status page.
    now: float
    started: int
    since: float
    # Stacks that the worker has dumped.
    dumps: str
    module_requests: list[ModuleRequest]
    # Only in the last report.
    exit_status: ExitStatus | None
    startup_error: tuple[str, str] | None


def _throw(error: BaseException) -> NoReturn:
    raise error


class _Failure:
    """Unpickling it raises the error."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _throw, (self._error,)


def failure(error: Exception) -> Payload:
    """In the place of a value that could not be moved. Loading it raises, which fails its task and no other."""
    kind = MemoryError if isinstance(error, MemoryError) else OSError  # a worker need not import Ray for these
    return Payload(PICKLE, pickle.dumps(_Failure(kind(str(error)))))


def with_blocks_moved(outcomes: list[Outcome], move: Callable[[BlockId, int], BlockId]) -> list[Outcome]:
    """`move` is given each block's id and its length in bytes, and returns the id to put in its place."""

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
