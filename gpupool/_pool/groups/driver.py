"""Carrying out the scheduler's instructions about groups, and ending a group when its ranks have ended or one fails.

All of it runs on the supervisor's thread.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Protocol, cast

from gpupool._distributed import torchrun
from gpupool._distributed.store import Store
from gpupool._errors import GPUPoolError, summarise
from gpupool._pool.errands.threads import Errands
from gpupool._pool.groups.job import Job, Member
from gpupool._pool.task import INTERRUPT_GRACE, AnyThreadReceiver, GroupTask, ResultReceiver, Task
from gpupool._protocol.messages import Setup
from gpupool._scheduler.groups import GroupScheduler
from gpupool._scheduler.model import Disband, Form, Schedulable, Start


class Tasks(Protocol):
    """What is done to a group's task, or to a member, as to any other. `Dispatcher` is that."""

    def interrupt(self, task: Task, grace: float) -> bool: ...

    def retry(self, rank: int, task: Task) -> bool: ...


class GroupDriver:
    """Owns a `Job` and a store for each group that holds slots."""

    def __init__(self, scheduler: GroupScheduler, tasks: Tasks, errands: Errands, setups: list[Setup]) -> None:
        """`setups` are those of the pool's ordinary workers."""
        self._scheduler = scheduler
        self._tasks = tasks
        self._errands = errands
        self._setups = setups
        self._jobs: dict[Schedulable, Job] = {}
        self._stores: dict[Job, Store] = {}

    # Questions.

    def setup_for(self, rank: int) -> Setup | None:
        """The first message of the worker that is to be launched for this slot, if that is for a group."""
        slot = self._scheduler.slots[rank]
        return self._jobs[slot.group].setups[rank] if slot.group is not None and slot.is_for_group else None

    def running(self) -> list[Task]:
        return [job.group for job in self._jobs.values() if job.members]

    def deadline(self) -> float:
        """When to call `advance`."""
        return min((job.stop_at if job.unsettled else 0.0 for job in self._jobs.values()), default=math.inf)

    # The scheduler's instructions.

    def carry_out(self, instruction: Form | Start | Disband) -> None:
        match instruction:
            case Form(group, ranks):
                self._form(cast(GroupTask, group), ranks)
            case Start(group):
                job = self._jobs[group]
                job.group.has_started = True
                job.members = [Member(job, index, rank) for index, rank in enumerate(job.setups)]
                for member in job.members:
                    self._scheduler.hold(member)
            case Disband(group):
                self._forget(group)

    def _form(self, group: GroupTask, ranks: list[int]) -> None:
        try:
            store = Store()
        except OSError as error:
            self._fail_for_want_of_a_store(group, summarise(error))
            return
        tries = torchrun.Tries(made=group.attempts, left=group.retries)
        setups = torchrun.setups_for([self._setups[rank] for rank in ranks], store.port, tries)
        job = self._jobs[group] = Job(group, dict(zip(ranks, setups, strict=True)))
        self._stores[job] = store
        self._errands.run(id(store), functools.partial(self._serve, group, store))

    def _serve(self, group: GroupTask, store: Store) -> None:
        """An errand, since torch looks up the host's name meanwhile."""
        try:
            store.serve()
        except (OSError, RuntimeError) as error:
            self._errands.come_back(self._fail_for_want_of_a_store, group, summarise(error))

    def _fail_for_want_of_a_store(self, group: GroupTask, reason: str) -> None:
        self.interrupt(group, grace=0.0)
        self._scheduler.withdraw({group})
        group.fail(GPUPoolError(f"{group.name} cannot run, since its ranks can have no store to meet at: {reason}"))

    def _forget(self, group: Schedulable) -> None:
        if (job := self._jobs.pop(group, None)) is not None:
            store = self._stores.pop(job)
            self._errands.run(id(store), store.close)
            self._errands.let_go(job)

    # Ending.

    def interrupt(self, group: Task, grace: float) -> bool | None:
        """Have every rank stop. Returns whether any had yet to finish, or None if the group has not started."""
        job = self._jobs.get(group)
        if job is None or not job.members:
            return None
        job.is_interrupted = True
        were_running = [self._tasks.interrupt(member, grace) for member in job.members]
        return any(were_running)

    def forbid_retries(self, chosen: Callable[[ResultReceiver], bool]) -> None:
        """For groups that are interrupted. One of their ranks may have crashed already."""
        for group in self.running():
            if chosen(group.receiver):
                group.retries = 0

    def advance(self) -> None:
        """Act on what members have reported. That may be in the middle of anything, so `Job` only takes note."""
        for job in list(self._jobs.values()):
            if job.stop_at <= time.perf_counter():
                job.stop_at = math.inf
                job.is_stopping = True
                self.interrupt(job.group, INTERRUPT_GRACE)
            if not job.unsettled:
                self._end(job)

    def _end(self, job: Job) -> None:
        group = job.group
        self._scheduler.disband(group)
        if isinstance(group.receiver, AnyThreadReceiver):
            group.receiver.has_objects = True
        if (cause := job.cause()) is None:
            group.end([(job.values, None)])
        elif not (cause.is_worth_retrying and self._tasks.retry(cause.rank, group)):
            group.fail(cause.error)
        job.members = []  # they refer to it, and its arguments' memory should not wait for the cycle collector
        self._forget(group)

    def close(self) -> None:
        for group in list(self._jobs):
            self._forget(group)
