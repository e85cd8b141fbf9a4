"""What the scheduler knows of tasks and workers, and the instructions that it gives."""

import enum
from typing import NamedTuple

# A task's weight is its share of a worker's queue. A worker holds four slow tasks (one running, one
# uploading, one about to, one on its way), or enough quick ones to stay busy while the caller waits for the GIL.
HEAVY = 64
CAPACITY = 4 * HEAVY
_SECONDS_PER_UNIT = 50e-6
_BYTES_PER_UNIT = 32 << 10


class DurationEstimate:
    """How long tasks of one kind have taken: quick to believe a slow one, slow to believe a quick one."""

    __slots__ = ("seconds",)

    def __init__(self) -> None:
        self.seconds: float | None = None

    def record(self, seconds: float) -> None:
        half = (self.seconds or 0.0) / 2
        self.seconds = seconds if seconds > half else half


class Job:
    """The scheduler's view of a task."""

    __slots__ = ("avoid", "avoid_rank", "estimate", "nbytes", "order", "rank", "resides", "retries")

    def __init__(self, estimate: DurationEstimate, nbytes: int, retries: int) -> None:
        self.estimate, self.nbytes, self.retries = estimate, nbytes, retries
        self.order = 0
        # The device that it last failed on.
        self.avoid: str | None = None
        # The rank where it last ran out of memory.
        self.avoid_rank: int | None = None
        # The one rank that may run it.
        self.rank: int | None = None
        # It leaves something in its worker, which may not be retired until the scheduler hears `left`.
        self.resides = False

    def weight(self) -> int:
        if self.estimate.seconds is None:
            return HEAVY
        weight = 1 + int(self.estimate.seconds / _SECONDS_PER_UNIT) + self.nbytes // _BYTES_PER_UNIT
        return weight if weight < HEAVY else HEAVY


class State(enum.Enum):
    STARTING = "starting"
    READY = "ready"
    # It takes no more tasks, and will be replaced when it has ended.
    ENDING = "ending"
    # No process: its workers keep dying idle, so the next is started only when there is work.
    DORMANT = "dormant"
    OUT = "out of service"


TRANSITIONS = {
    State.STARTING: {State.READY, State.STARTING, State.OUT},
    State.READY: {State.ENDING, State.STARTING, State.DORMANT, State.OUT},
    State.ENDING: {State.STARTING, State.DORMANT, State.OUT},
    State.DORMANT: {State.STARTING},
    State.OUT: set(),
}


class Slot:
    """A rank, and whichever worker holds it now."""

    def __init__(self, rank: int, device: str) -> None:
        self.rank, self.device = rank, device
        self.state = State.STARTING
        # Tasks sent and not finished, in order, with their weights.
        self.queue: dict[Job, int] = {}
        self.load = 0
        # How many at the head of the queue are known to have started, and cannot be taken back.
        self.claimed = 0
        # By this worker.
        self.finished = 0
        self.residents = 0
        # Tasks in a row that ran out of memory here, and whether it is being left alone for that.
        self.exhaustions = 0
        self.resting = False
        # Its worker is waiting for room in a cluster, which may never come.
        self.is_absent = False
        # It is on a task so long that nothing should wait behind it.
        self.stalled = False
        # The scheduler's count of finished weight when this worker last moved on.
        self.progress = 0
        self.last_dealt = 0
        # Deaths in a row: while starting, and without having begun any task.
        self.failed_starts = 0
        self.idle_deaths = 0

    def become(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], (self.state, state)
        self.state = state


class Send(NamedTuple):
    rank: int
    job: Job


class TakeBack(NamedTuple):
    """Take back what the worker has not started, and answer with `recalled`."""

    rank: int


class Launch(NamedTuple):
    rank: int


class Retire(NamedTuple):
    rank: int


class GiveUp(NamedTuple):
    """The rank is out of service."""

    rank: int


Instruction = Send | TakeBack | Launch | Retire | GiveUp
