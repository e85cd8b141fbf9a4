"""What every system says of a running process."""

from typing import NamedTuple


class Listed(NamedTuple):
    """One process. It stays equal to itself in later listings only by `pid` and `birth`."""

    pid: int
    parent: int
    # The id of the process that leads its session. On Windows, this process's id if it is in our job, or else 0.
    session: int
    # When it started, in seconds of the system's `clock`, and to within its `PRECISION`.
    birth: float
    # It has ended, and waits for its parent to collect it.
    is_zombie: bool
