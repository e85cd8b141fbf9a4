"""What each worker is doing. It only reads, so any thread may ask, and never waits."""

import dataclasses
from typing import NamedTuple

from gpupool._features.stats.stats import Stats, WorkerStats
from gpupool._pool.pool import Pool
from gpupool._scheduler.model import Slot, State
from gpupool._table import Table


class Activity(NamedTuple):
    state: str
    pid: int | None = None
    function: str = ""


def activity(pool: Pool, slot: Slot) -> Activity:
    link = pool.supervisor.links.get(slot.rank)
    if link is None:
        return Activity("ended" if pool.closed and slot.state is not State.OUT else slot.state.value)
    if task := link.tasks.get(link.process.status_page.started):
        return Activity("running", link.process.pid, task.call.origin.name)
    if slot.is_absent:
        return Activity("waiting for room")
    if slot.resting:
        return Activity("resting", link.process.pid)
    return Activity("idle" if slot.state is State.READY else slot.state.value, link.process.pid)


def worker_table(name: str, pool: Pool) -> Table:
    slots = pool.supervisor.scheduler.slots
    rows = [
        (slot.rank, slot.device, state, pid or "", function)
        for slot in slots
        for state, pid, function in [activity(pool, slot)]
    ]
    condition = ", broken" if pool.supervisor.dispatcher.broken else ", shut down" if pool.closed else ""
    title = f"{name}: {len(slots)} worker{'s' * (len(slots) > 1)}{condition}"
    return Table(title, ("rank", "device", "state", "pid", "function"), rows)


def stats(pool: Pool) -> Stats:
    workers = []
    for slot, counters in zip(pool.supervisor.scheduler.slots, pool.supervisor.counters, strict=True):
        totals = dataclasses.asdict(counters)
        restarts = max(0, totals.pop("launches") - 1)
        workers.append(WorkerStats(slot.rank, slot.device, *activity(pool, slot)[:2], restarts=restarts, **totals))
    return Stats(workers)
