"""Which sleeping rank to start a worker for. A rank sleeps after its `idle_timeout`, or while its GPU has no room.

Only as many are woken as there are tasks that cannot start, so one task does not take back every GPU of a machine.
"""

import itertools
from collections.abc import Iterator

from gpupool._scheduler.model import DORMANT, ENDING, STARTING, Schedulable, WorkerSlot
from gpupool._scheduler.scheduler import Scheduler


def _unstarted(scheduler: Scheduler) -> Iterator[Schedulable]:
    yield from scheduler.waiting()
    for slot in scheduler.slots:
        yield from itertools.islice(slot.queue, max(1, slot.claimed), None)


def _is_spoken_for(slot: WorkerSlot) -> bool:
    """By a fresh task or a group, which choose their own slots."""
    return slot.is_kept or slot.group is not None


def _will_take_a_task(slot: WorkerSlot) -> bool:
    return slot.state in (STARTING, ENDING) and not (slot.is_asleep or slot.is_absent or _is_spoken_for(slot))


def next_to_wake(scheduler: Scheduler, queued: int) -> WorkerSlot | None:
    """Ask when all has been sent that can be, and again after each. The driver holds `queued` more tasks."""
    sleepers = [
        slot for slot in scheduler.slots if slot.is_asleep and slot.state is DORMANT and not slot.is_backing_off
    ]
    if not sleepers:
        return None
    tasks = list(_unstarted(scheduler))
    for slot in sleepers:
        # Only starting a worker tells whether there is room again.
        if scheduler.has_clients or _is_spoken_for(slot) or (slot.is_absent and (tasks or queued)):
            return slot
    coming = list(filter(_will_take_a_task, scheduler.slots))
    for task in tasks:
        if task.is_fresh:
            continue
        if soon := scheduler.suitable(task, coming):
            coming.remove(soon[0])
        elif able := scheduler.suitable(task, sleepers):
            return able[0]
    return sleepers[0] if queued > len(coming) else None
