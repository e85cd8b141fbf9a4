"""What a worker hears of `batched` from its caller, and what it and a client say to each other.

    client ---- Request ------------------> worker <---- Serve, EndService ---- the pool's process
           <--- Welcome, Trying, Answer, Goodbye

Client and worker also exchange the core's `Attach` and `Forget`, and a client sends `Release`, for blocks.
"""

from typing import NamedTuple

from gpupool._protocol import payloads
from gpupool._protocol.messages import Run
from gpupool._protocol.payloads import BlockId, Payload, make
from gpupool._protocol.wire_format import Flat, message
from gpupool._serialize.collate import Form

# The bytes that a client or a worker reads at once. Each connection has a buffer of this size.
READ_SIZE = 128 << 10

# From the pool's process to a worker.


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
    # False in a worker that is reserved for a fresh task: it answers only that task's calls.
    serves_clients: bool
    # It has the function, and no items.
    run: Run


@message
class EndService(NamedTuple):
    """Stop serving the function that has this key."""

    key: bytes


# From a client, once the handshake is over.


@message
class Request(NamedTuple):
    """One call. Its arguments are a row: a form, and a payload for each leaf of that."""

    id: int
    form: Form
    # Whether the row is (args, kwargs), and not args alone.
    has_keywords: bool
    leaves: list[Payload]
    # It was in flight when a worker died. It runs by itself, so that if it was the cause, it fails by itself.
    runs_alone: bool = False

    def flatten(self) -> Flat:
        id, form, has_keywords, leaves, runs_alone = self
        return "Request", id, form, has_keywords, [*map(payloads.flatten, leaves)], runs_alone

    @staticmethod
    def restore(flat: Flat) -> "Request":
        _, id, form, has_keywords, leaves, runs_alone = flat
        return make(Request, (id, form, has_keywords, [*map(payloads.restore, leaves)], runs_alone))


# To a client.


@message
class Welcome(NamedTuple):
    """The first message. `fd` is the worker's status page, where a client sees whether it is running a task."""

    fd: int


@message
class Trying(NamedTuple):
    """A request that runs alone is about to. If the worker dies now, no other such request is to blame."""

    id: int


@message
class Answer(NamedTuple):
    """One call's row of the output, or its exception."""

    id: int
    form: Form
    leaves: list[Payload]
    # The blocks that the leaves lie in, for the client to release.
    blocks: list[BlockId]
    # If the value is an exception.
    traceback: str | None

    def flatten(self) -> Flat:
        id, form, leaves, blocks, traceback = self
        return "Answer", id, form, [*map(payloads.flatten, leaves)], blocks, traceback

    @staticmethod
    def restore(flat: Flat) -> "Answer":
        _, id, form, leaves, blocks, traceback = flat
        return make(Answer, (id, form, [*map(payloads.restore, leaves)], blocks, traceback))


@message
class Goodbye(NamedTuple):
    """The worker has stopped serving. What it has not answered has not run."""
