"""Who may start a task that was sent ahead: whoever reads its ticket from the pipe.

The worker reads one ticket before each task. The caller takes tasks back by reading all the rest,
which needs no help from a worker that is stuck in C. Tickets are written before their tasks are sent,
and a task that is sent again gets a new one, so a worker that finds the pipe empty knows that every
task it holds has been taken back.
"""

import array
import struct

from gpupool._os.ipc import Pipe

_TICKET = struct.Struct("q")


def issue(pipe: Pipe, tickets: list[int]) -> None:
    """The scheduler sends fewer tasks ahead than the smallest pipe holds tickets."""
    pipe.write(array.array("q", tickets).tobytes())


def claim(pipe: Pipe) -> int | None:
    data = pipe.read(_TICKET.size)
    return _TICKET.unpack(data)[0] if data else None


def take_back(pipe: Pipe) -> list[int]:
    return array.array("q", pipe.read(1 << 16) or b"").tolist()
