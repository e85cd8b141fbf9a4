"""The descriptors that the caller hands to each new worker, before any message can be sent."""

import struct
from typing import NamedTuple


class WorkerFds(NamedTuple):
    """The descriptors that every worker starts with. On Windows they are handles."""

    # The worker's end of its connection to the caller.
    channel: int
    # The reading end of the pipe of tickets.
    tickets: int
    # The shared memory of its status page.
    status_page: int
    # The file that it writes its stack to when it crashes or is interrupted.
    dumps: int
    # The file for what its tasks `report`.
    reports: int


class ForkFds(NamedTuple):
    """The descriptors that the fork server needs, beside the `WorkerFds`, to start one worker."""

    # A pipe that is never written. When the caller's end closes, the kernel kills the worker's process group.
    lifeline: int
    # A pipe on which the server writes the worker's process id, and later its exit code.
    status: int
    stdout: int
    stderr: int
    # The socket that this request came through, for the worker to ask for CPU workers of its own.
    server: int


# The form of each of the two numbers on `ForkFds.status`.
STATUS = struct.Struct("i")
# A request's one byte. With the first come `WorkerFds` and `ForkFds`. With the second come the new server's end of its
# socket, on which a pickled `Preload` waits, and `ForkFds`.
NEW_WORKER, NEW_SERVER = b"w", b"s"


class Preload(NamedTuple):
    """What a fork of a fork server imports before it becomes a server itself, and where it looks."""

    modules: list[str]
    environment: dict[str, str]
    path: list[str]
