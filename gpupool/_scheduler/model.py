"""What the scheduler knows of tasks and workers, and the instructions that it gives."""

import enum
from typing import NamedTuple

# A task's weight is its share of a worker's queue. A worker holds four slow tasks (one running, one
# uploading, one about to, one on its way), or enough quick ones to stay busy while the caller waits for the GIL.
HEAVY = 64
CAPACITY = 4 * HEAVY
_SECONDS_PER_UNIT = 50e-6
_BYTES_PER_UNIT = 32 << 10
# Tasks in a row that run out of memory on a worker, before it backs off.
OOMS_UNTIL_BACK_OFF = 2


class DurationEstimate:
    """How long tasks of one kind have taken: quick to believe a slow one, slow to believe a quick one."""

    __slots__ = ("seconds",)

    def __init__(self) -> None:
        self.seconds: float | None = None

    def record(self, seconds: float) -> None:
        half = (self.seconds or 0.0) / 2
        self.seconds = seconds if seconds > half else half


class Schedulable:
    """The scheduler's view of a task: what it weighs, and where it may run."""

    __slots__ = ("avoid_device", "avoid_rank", "estimate", "nbytes", "opens_stream", "order", "rank", "retries")
    # Few tasks differ in these, so only a subclass has room for values of its own.
    # It has none of the options below.
    is_plain = True
    # Its time limit, which may be infinite. None is the pool's.
    timeout: float | None = None
    # Higher starts first.
    priority = 0
    # It needs a worker that has run nothing, and that ends after it.
    is_fresh = False
    # If it is a group, and so fresh too: how many workers it needs at once. A *member* is one rank's part of a group.
    ranks = 0
    is_member = False

    def __init__(self, estimate: DurationEstimate, nbytes: int, retries: int) -> None:
        self.estimate = estimate
        self.nbytes = nbytes
        # How many are left.
        self.retries = retries
        # Its place in line, which it keeps when it is taken back or retried.
        self.order = 0
        # The device that it last failed on.
        self.avoid_device: str | None = None
        # The rank where it last ran out of memory.
        self.avoid_rank: int | None = None
        # The one rank that may run it.
        self.rank: int | None = None
        # It leaves a stream open in its worker, which may not be retired until `Scheduler.stream_closed`.
        self.opens_stream = False

    def weight(self) -> int:
        if self.estimate.seconds is None:
            return HEAVY
        weight = 1 + int(self.estimate.seconds / _SECONDS_PER_UNIT) + self.nbytes // _BYTES_PER_UNIT
        return weight if weight < HEAVY else HEAVY


class State(enum.Enum):
    """Where a rank's worker is in its life. `lifecycle.table` has the moves between them."""

    STARTING = "starting"
    READY = "ready"
    # It takes no more tasks, and will be replaced when it has ended.
    ENDING = "ending"
    # No process until there is work: it `is_asleep`, or its workers keep dying idle.
    DORMANT = "dormant"
    OUT = "out of service"


# These are quicker to look up than an enum's attributes, and the scheduler does so for every task.
STARTING = State.STARTING
READY = State.READY
ENDING = State.ENDING
DORMANT = State.DORMANT
OUT = State.OUT


class WorkerSlot:
    """A rank, and whichever worker holds it now."""

    def __init__(self, rank: int, device: str, max_tasks: float) -> None:
        self.rank = rank
        self.device = device

        # The rank's `Lifecycle` assigns these, and the scheduler reads them.
        self.state = STARTING
        # It is waiting for room, in a cluster or on its GPU, which may never come.
        self.is_absent = False
        # Its worker was ended for being idle, or found no room, and the next has not been launched.
        self.is_asleep = False
        # Tasks in a row that ran out of memory here, and whether it is left alone, for that or for want of room.
        self.oom_streak = 0
        self.is_backing_off = False

        # The scheduler assigns the rest.
        # Tasks sent and not finished, in order, with their weights, and the sum of those.
        self.queue: dict[Schedulable, int] = {}
        self.load = 0
        # How many at the head of the queue are known to have started, and cannot be taken back.
        self.claimed = 0
        # Tasks that this worker has finished, and streams that are open in it.
        self.finished = 0
        self.open_streams = 0
        # How many this worker may be given. It is retired once it has finished those, and `is_retired` then says so.
        self.max_tasks = max_tasks
        self.is_retired = False
        # A fresh task is waiting for the rank's next worker.
        self.is_kept = False
        # The worker is for one task, and serves no clients. Any other that `had_clients` may have run their calls.
        self.is_reserved = False
        self.had_clients = False
        # Whether the pool has clients now.
        self.has_clients = False
        # The group that holds it, and whether its worker is started as one of that group's ranks.
        self.group: Schedulable | None = None
        self.is_for_group = False
        # It is on a task so long that nothing should wait behind it.
        self.stalled = False
        # The scheduler's count of finished weight when this worker last moved on.
        self.progress = 0
        # When it was last given work, by the scheduler's serial numbers. Equal loads take turns by this.
        self.last_assigned = 0

    def is_new(self) -> bool:
        """Whether its worker has run nothing but the initializer."""
        return not (self.finished or self.queue or self.had_clients)

    def is_healthy(self) -> bool:
        """Whether a task may be kept waiting for this rank, rather than run where it has failed before."""
        return self.state is not OUT and self.oom_streak < OOMS_UNTIL_BACK_OFF and not self.is_absent


class Send(NamedTuple):
    rank: int
    task: Schedulable


class TakeBack(NamedTuple):
    """Take back what the worker has not started, and answer with `taken_back`."""

    rank: int


class Wake(NamedTuple):
    """There is work, so tell this dormant rank's lifecycle that it is needed."""

    rank: int


class Retire(NamedTuple):
    """The worker has run its last task, or a fresh one needs its place. Tell its lifecycle to dismiss it."""

    rank: int


class Form(NamedTuple):
    """The group holds these slots. Launch each, while it `is_for_group`, as the rank that it has in this list."""

    group: Schedulable
    ranks: list[int]


class Start(NamedTuple):
    """The group's workers are all ready. Make a member for each, and `hold` those."""

    group: Schedulable


class Disband(NamedTuple):
    """The group no longer holds its slots, and never started in them."""

    group: Schedulable


class Refuse(NamedTuple):
    """The group has more ranks than are left in service, and is out of the line. Fail it."""

    group: Schedulable


Instruction = Send | TakeBack | Wake | Retire | Form | Start | Disband | Refuse
