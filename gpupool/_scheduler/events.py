"""What a worker's `Lifecycle` is told, and the instructions that it answers with.

They name a task by its ticket and hold only plain data, so a history of them keeps no task's memory alive.
"""

import enum
from typing import NamedTuple

# Events: what the worker has done.


class Launched(NamedTuple):
    """A process is on its way."""


class LaunchFailed(NamedTuple):
    """No process can be started, now or later."""


class LaunchPostponed(NamedTuple):
    """No process has been started, since the GPU that the pool let go of is someone else's now."""

    summary: str


class WaitingForRoom(NamedTuple):
    """The cluster has no room for it yet."""


class Ready(NamedTuple):
    """It has run the initializer."""

    pid: int | None


class StartFailed(NamedTuple):
    """It raised while starting, and exits."""

    summary: str
    traceback: str
    # Whether its GPU was out of memory, or in another's exclusive use.
    is_gpu_full: bool = False
    in_initializer: bool = False


class ContextLost(NamedTuple):
    """The running task ruined its CUDA context."""

    summary: str
    traceback: str


class OutOfMemory(NamedTuple):
    """A task has ended, out of GPU memory."""

    ticket: int


class HadMemory(NamedTuple):
    """A task has ended in another way, after one that ran out of memory."""


class Stopped(NamedTuple):
    """The task that was told to stop has ended."""

    ticket: int


class Disconnected(NamedTuple):
    """Its channel has closed."""


class Died(NamedTuple):
    """Its process has ended, and all that it wrote has been read."""

    how: str
    # The tasks that it was sent and did not report done, and the last ticket that it may have started.
    unfinished: tuple[int, ...]
    last_started: int
    # The tasks that it reported done, whose results are wanted and had not left the GPU.
    downloading: tuple[int, ...]
    # Whether it had begun any work for clients, which does not pass through the scheduler.
    served_clients: bool
    # Of all those tasks, the ones that were allowed to overlap with others, and may have.
    may_rerun: tuple[int, ...] = ()


# Events: what the pool wants.


class Needed(NamedTuple):
    """There is work for a rank that has no process."""


class MayBeWorking(NamedTuple):
    """It has been sent a task, or has clients, so its running time needs watching."""

    # That task's own time limit, if it has one.
    timeout: float | None = None


class Interrupt(NamedTuple):
    """The user wants this running task stopped."""

    ticket: int
    grace: float
    # Whether its error waits until it has stopped or been killed, so that its clean-up is over by then.
    is_awaited: bool = False


class Overran(NamedTuple):
    """The answer to `ConfirmOverrun`, if it is yes."""

    ticket: int


class ShutdownWaits(NamedTuple):
    """The pool is closing, and waits for a stream that is open in this worker."""


class Dismiss(NamedTuple):
    """It has no more work to do, or has been retired."""

    grace: float


class Terminate(NamedTuple):
    """The user has called `terminate_workers` or `kill_workers`."""

    kill: bool


# Events: a deadline has passed. `Lifecycle.due` makes these.


class Activity(NamedTuple):
    """What a worker is doing, as its status page says."""

    # The task that it started last. 0 if that has been reported done.
    ticket: int
    # When the running time of that task or batch began. It lies ahead while the worker's time does not count.
    since: float
    is_in_batch: bool
    # Whether nobody will read that task's result once the pool is closing.
    is_expendable: bool
    # That task's own time limit, if it has one.
    timeout: float | None = None
    # From the system, and not from the page: whether the process is held, as by SIGSTOP.
    is_suspended: bool = False


class GraceOver(NamedTuple):
    """It has neither stopped nor exited in the time that it was given."""


class BackOffOver(NamedTuple):
    """It may try one task again, or a worker may be started again."""


class IdleCheck(NamedTuple):
    """It is time to see whether it has had any work since the last such look."""


class TimeCheck(NamedTuple):
    """What it is running may have reached `task_timeout`."""

    activity: Activity


class FreezeCheck(NamedTuple):
    """It is time to see whether it has moved since the last such look."""

    activity: Activity


class ShutdownCheck(NamedTuple):
    """Shutdown has waited long enough for an expendable task."""

    activity: Activity


Event = (
    Launched | LaunchFailed | WaitingForRoom | Ready | StartFailed | ContextLost | OutOfMemory | HadMemory | Stopped
    | Disconnected | Died | Needed | MayBeWorking | Interrupt | Overran | ShutdownWaits | Dismiss | Terminate
    | GraceOver | BackOffOver | TimeCheck | FreezeCheck | ShutdownCheck | IdleCheck | LaunchPostponed
)  # fmt: skip


# Instructions about a living worker.


class SignalStop(NamedTuple):
    """Have it dump its stack, and raise `KeyboardInterrupt` in this task."""

    ticket: int


class SendNoMore(NamedTuple):
    """Tell the scheduler that it is stalled."""


class ConfirmOverrun(NamedTuple):
    """Take back what it has not claimed. If this task is then its last and is really overdue, report `Overran`."""

    ticket: int


class InterruptCall(NamedTuple):
    """Interrupt this task, and cancel the others that belong to the same call."""

    ticket: int
    grace: float


class FailAsInterrupted(NamedTuple):
    ticket: int


class FailAsTimedOut(NamedTuple):
    """Or retry it. The error shows the stack that the worker dumped."""

    ticket: int


class DiscardStack(NamedTuple):
    """Or a later error would show it."""


class RetryIfAllowed(NamedTuple):
    """A task that has no retries left ends with its own error."""

    ticket: int


class BackOff(NamedTuple):
    """Take back what it has not claimed. The first time in a streak, warn the user."""

    seconds: float
    is_first: bool


class AskToExit(NamedTuple):
    pass


class SendSigterm(NamedTuple):
    pass


class Kill(NamedTuple):
    pass


# Instructions about a dead one.


class Fault(enum.Enum):
    """The kind of error that a task gets from its worker's death."""

    TERMINATED = enum.auto()
    INTERRUPTED = enum.auto()
    TIMED_OUT = enum.auto()
    FROZEN = enum.auto()
    CONTEXT_LOST = enum.auto()
    CRASHED = enum.auto()
    DOWNLOAD_LOST = enum.auto()


class Requeue(NamedTuple):
    """Empty its queue in the scheduler. These tasks never started, and wait again at no cost."""

    tickets: tuple[int, ...]


class Blame(NamedTuple):
    """Fail this task, or retry it."""

    ticket: int
    fault: Fault


class Rerun(NamedTuple):
    """This task was lost, and may be innocent. Run it again at no cost, and this time with no overlap."""

    ticket: int


class FailStreams(NamedTuple):
    """End the streams that were open in it."""


class CancelWaiting(NamedTuple):
    """No worker will run the tasks that wait."""


# Instructions about a rank that has no process.


class Launch(NamedTuple):
    pass


class ReleaseDevice(NamedTuple):
    """No rank on this device has a process, so let others have it."""


class AwaitRoom(NamedTuple):
    """The first time in a streak, warn the user."""

    seconds: float
    is_first: bool


class GiveUp(NamedTuple):
    """The rank is out of service."""


Instruction = (
    SignalStop | SendNoMore | ConfirmOverrun | InterruptCall | FailAsInterrupted | FailAsTimedOut | DiscardStack
    | RetryIfAllowed | BackOff | AskToExit | SendSigterm | Kill | Requeue | Blame | Rerun | FailStreams
    | CancelWaiting | Launch | ReleaseDevice | AwaitRoom | GiveUp
)  # fmt: skip
