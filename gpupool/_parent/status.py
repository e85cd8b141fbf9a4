"""What each worker is doing. It only reads, so any thread may ask, and never waits."""

import dataclasses
from typing import NamedTuple

from gpupool._parent.core.model import Seat, State
from gpupool._parent.pool import Pool
from gpupool._parent.stats import Stats, WorkerStats
from gpupool._parent.table import Table


class Activity(NamedTuple):
    state: str
    pid: int | None = None
    function: str = ""


def activity(pool: Pool, seat: Seat) -> Activity:
    link = pool.supervisor.links.get(seat.rank)
    if link is None:
        return Activity("ended" if pool.closed and seat.state is not State.OUT else seat.state.value)
    if task := link.tasks.get(link.process.board.started):
        return Activity("running", link.process.pid, task.call.origin.name)
    if seat.is_absent:
        return Activity("waiting for room")
    if seat.resting:
        return Activity("resting", link.process.pid)
    return Activity("idle" if seat.state is State.READY else seat.state.value, link.process.pid)


def worker_table(name: str, pool: Pool) -> Table:
    seats = pool.supervisor.scheduler.seats
    rows = [
        (seat.rank, seat.device, state, pid or "", function)
        for seat in seats
        for state, pid, function in [activity(pool, seat)]
    ]
    condition = ", broken" if pool.supervisor.dispatcher.broken else ", shut down" if pool.closed else ""
    title = f"{name}: {len(seats)} worker{'s' * (len(seats) > 1)}{condition}"
    return Table(title, ("rank", "device", "state", "pid", "function"), rows)


def stats(pool: Pool) -> Stats:
    workers = []
    for seat, ledger in zip(pool.supervisor.scheduler.seats, pool.supervisor.ledgers, strict=True):
        totals = dataclasses.asdict(ledger)
        restarts = max(0, totals.pop("launches") - 1)
        workers.append(WorkerStats(seat.rank, seat.device, *activity(pool, seat)[:2], restarts=restarts, **totals))
    return Stats(workers)
