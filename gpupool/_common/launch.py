"""What the caller hands the fork server for each worker, and what it hears back."""

import struct
from typing import NamedTuple


class Descriptors(NamedTuple):
    channel: int
    tickets: int
    # The worker writes a byte here when a result has finished leaving the GPU.
    landings: int
    board: int
    # Never written. When the caller's end closes, the kernel kills the worker's process group.
    lifeline: int
    # The server writes the worker's process id here, and later its exit code.
    status: int
    stdout: int
    stderr: int


STATUS = struct.Struct("i")
