"""A task that has `ranks`, one try at it, and its ranks' own tasks."""

import math
import signal
import time
from typing import Any, NamedTuple

from gpupool._errors import SECONDS_FOR_THE_CAUSE, RemoteTraceback, WorkerCrashedError, is_lost_peer
from gpupool._pool.reporting.report_log import KeepsReports, ReportLog
from gpupool._pool.task import SCHEDULED, GroupTask, ResultReceiver, Results, Task
from gpupool._protocol.messages import Label, Setup


class Member(Task):
    """What one rank of a group runs. Its `rank` is its worker's in the pool, and its `index` its own in the group."""

    is_plain = False
    is_member = True
    index: int
    rank: int

    def __init__(self, job: "Job", index: int, rank: int) -> None:
        group = job.group
        super().__init__(group.call, group.items, job, retries=0, index=index)
        self.stage = SCHEDULED
        self.rank = rank
        self.timeout = group.timeout
        self.priority = group.priority
        self._name = f"{group.name} (rank {index})"
        if group.label is not None:
            name = f"{group.label.name}-rank{index}"
            self.label = Label(name, (name,), group.label.is_named, group.label.log_dir)
        # It has failed in a way that may not recur.
        self.is_worth_retrying = False

    @property
    def name(self) -> str:
        return self._name


class Failure(NamedTuple):
    """How one rank of a group has failed. `rank` is the pool's."""

    rank: int
    error: BaseException
    is_worth_retrying: bool


class Job(KeepsReports):
    """One try at a group's task. As its members' `ResultReceiver` it only takes note, and the driver acts on that."""

    def __init__(self, group: GroupTask, setups: dict[int, Setup]) -> None:
        """`setups` are by the pool's ranks, in the order of the group's."""
        self.group = group
        self.setups = setups
        # There are none while its workers are starting.
        self.members: list[Member] = []
        self.values: list[Any] = [None] * len(setups)
        self.unsettled = len(setups)
        # In the order of their arrival.
        self._failures: list[Failure] = []
        # When to stop the ranks that are left. Only failures from before that can be the cause.
        self.stop_at = math.inf
        self.is_stopping = False
        # Every rank has been told to stop, and has a grace that the first to stop must not cut short.
        self.is_interrupted = False

    @property
    def cell(self) -> int:
        return self.group.receiver.cell

    @cell.setter
    def cell(self, cell: int) -> None:
        self.group.receiver.cell = cell

    @property
    def report_log(self) -> ReportLog:
        receiver = self.group.receiver
        return receiver.report_log if isinstance(receiver, KeepsReports) else ReportLog()

    def cause(self) -> Failure | None:
        """The first failure of those least likely to be only the effect of another. None if no rank has failed."""
        return min(self._failures, key=lambda failure: _doubt(failure.error), default=None)

    def settle(self, task: Task, results: Results) -> None:
        assert isinstance(task, Member)
        ((self.values[task.index], error),) = results
        self.unsettled -= 1
        if error is not None and not (self.is_stopping or _is_clean_exit(error)):
            _name_the_rank(error, task.index)
            self._failures.append(Failure(task.rank, error, task.is_worth_retrying))
            if not self.is_interrupted:
                patience = SECONDS_FOR_THE_CAUSE if _doubt(error) else 0.0
                self.stop_at = min(self.stop_at, time.perf_counter() + patience)

    def withdrawn(self, task: Task) -> None:
        raise AssertionError("a member is interrupted, and never cancelled")

    def retried(self) -> None:
        pass


def call_behind(receiver: ResultReceiver) -> ResultReceiver:
    """The receiver by which a task's call is known. For a member, that is its group's."""
    return receiver.group.receiver if isinstance(receiver, Job) else receiver


def _is_clean_exit(error: BaseException) -> bool:
    """`torchrun` takes `sys.exit(0)` for success, and a script may end its other ranks so while the first saves."""
    return type(error) is SystemExit and isinstance(error.code, int | None) and not error.code


def _doubt(error: BaseException) -> int:
    """How likely a rank's error is to follow from another's. Torch aborts a process whose NCCL has lost a peer."""
    if type(error) is WorkerCrashedError and error.exitcode == -signal.SIGABRT:
        return 1
    return 2 if is_lost_peer(error) else 0


def _name_the_rank(error: BaseException, index: int) -> None:
    """The pool's own errors have it in the task's name."""
    cause = vars(BaseException)["__cause__"].__get__(error)
    if type(cause) is RemoteTraceback and cause.args[0].startswith("in worker"):
        cause.args = (f"in rank {index} of the group, {cause.args[0]}",)
