"""What a worker hears of `batched` from its caller, and what it and a client say to each other."""

from typing import Any, NamedTuple

from gpupool._protocol.messages import Run
from gpupool._protocol.payloads import BlockId
from gpupool._protocol.wire_format import message


@message
class Welcome(NamedTuple):
    """With the worker's board."""

    fd: int


@message
class Request(NamedTuple):
    id: int
    form: tuple[Any, ...]
    # Whether the form is of (args, kwargs), and not of args alone.
    has_keywords: bool
    leaves: list[Any]
    # It was in flight when a worker died. It runs by itself, so that if it was the cause, it fails by itself.
    is_suspect: bool = False


@message
class Trying(NamedTuple):
    """A suspect request is about to run."""

    id: int


@message
class Answer(NamedTuple):
    id: int
    form: tuple[Any, ...]
    leaves: list[Any]
    # The blocks among the leaves, for the client to release.
    places: list[BlockId]
    # If the value is an exception.
    traceback: str | None


@message
class Goodbye(NamedTuple):
    """What has not been answered has not run."""


@message
class Serve(NamedTuple):
    """Answer calls of a batched function, from whoever connects to the socket `fd` and has the key."""

    fd: int
    address: bytes
    key: bytes
    name: str
    max_size: int
    timeout: float
    to_device: bool
    # It has the function, and no items.
    run: Run


@message
class EndService(NamedTuple):
    key: bytes
