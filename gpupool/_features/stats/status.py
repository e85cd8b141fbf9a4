"""What each worker is doing. It only reads, so any thread may ask, and never waits for the supervisor."""

import dataclasses
import math
from typing import NamedTuple

from gpupool._features.stats.stats import StageStats, Stats, WorkerStats
from gpupool._pool.counters import StageCounters
from gpupool._pool.pool import Pool
from gpupool._pool.reporting import history
from gpupool._scheduler.model import State, WorkerSlot
from gpupool._table import Table


class WorkerStatus(NamedTuple):
    """A rank's state as users read it, its process, and the function that it is running."""

    state: str
    pid: int | None = None
    function: str = ""
    # Whether that is the name that the user gave the task.
    is_named: bool = False


def worker_status(pool: Pool, slot: WorkerSlot) -> WorkerStatus:
    worker = pool.supervisor.workers.get(slot.rank)
    if worker is None:
        if slot.state is not State.OUT and (pool.closed or slot.is_absent):
            return WorkerStatus("ended" if pool.closed else "waiting for room")
        return WorkerStatus(slot.state.value)
    if task := worker.tasks.get(worker.process.status_page.started):
        return WorkerStatus("running", worker.process.pid, task.name, bool(task.label and task.label.is_named))
    if slot.is_absent:
        return WorkerStatus("waiting for room")
    if slot.is_backing_off:
        return WorkerStatus("resting", worker.process.pid)
    return WorkerStatus("idle" if slot.state is State.READY else slot.state.value, worker.process.pid)


def worker_table(name: str, pool: Pool) -> Table:
    slots = pool.supervisor.scheduler.slots
    rows = []
    for slot in slots:
        status = worker_status(pool, slot)
        rows.append((slot.rank, slot.device, status.state, status.pid or "", status.function))
    title = f"{name}: 1 worker" if len(slots) == 1 else f"{name}: {len(slots)} workers"
    if pool.supervisor.dispatcher.broken:
        title += ", broken"
    elif pool.closed:
        title += ", shut down"
    return Table(title, ("rank", "device", "state", "pid", "function"), rows)


def stats(pool: Pool) -> Stats:
    """It also logs each worker's recent history, if the `gpupool` logger is at debug level."""
    workers = []
    for slot, counters in zip(pool.supervisor.scheduler.slots, pool.supervisor.counters, strict=True):
        status = worker_status(pool, slot)
        totals = dataclasses.asdict(counters)
        restarts = max(0, totals.pop("launches") - 1)
        workers.append(WorkerStats(slot.rank, slot.device, status.state, status.pid, restarts=restarts, **totals))
        if status.is_named:
            object.__setattr__(workers[-1], "running", status.function)
        if history.is_wanted():
            history.log_recent(pool.supervisor.driver.lifecycles[slot.rank], _in_detail(pool, slot, status))
    return Stats(workers, _stages(pool.supervisor.stages, sum(worker.tasks for worker in workers)))


def _stages(counters: StageCounters, tasks: int) -> list[StageStats]:
    if tasks > counters.tasks_at_last_event or not all(one.workers for one in counters.totals.values()):
        return []
    # A stage's report may overtake that of the stage before it.
    items = [one.items for one in counters.totals.values()]
    return [
        StageStats(
            name,
            one.workers,
            max(items[position:]),
            one.seconds,
            min(1.0, one.seconds / one.workers / (counters.seconds or math.inf)),
        )
        for position, (name, one) in enumerate(counters.totals.items())
    ]


def _in_detail(pool: Pool, slot: WorkerSlot, status: WorkerStatus) -> str:
    doing = f"{status.state} {status.function}".rstrip()
    worker = pool.supervisor.workers.get(slot.rank)
    if worker is None:
        return doing
    return (
        f"{doing} (pid {status.pid}, last ticket started {worker.process.status_page.started}, "
        f"unfinished tasks {len(worker.tasks)}, pending downloads {len(worker.downloads.waiting)}, "
        f"open streams {len(worker.open_streams)})"
    )
