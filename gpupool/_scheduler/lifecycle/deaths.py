"""The rules for a worker's death. It costs the tasks that had started, and nothing that was only sent to it."""

from gpupool._scheduler import events as ev
from gpupool._scheduler.events import Fault
from gpupool._scheduler.lifecycle import pauses
from gpupool._scheduler.lifecycle.life import NEVER, Instructions, Life
from gpupool._scheduler.model import STARTING

# Deaths in a row.
MOST_FAILED_STARTS = 3
IDLE_DEATHS_UNTIL_DORMANT = 3
MOST_IDLE_DEATHS = 20


def _started(life: Life, event: ev.Died) -> list[int]:
    """One that was told to stop counts, even if it had only been claimed: it must not run elsewhere."""
    return [ticket for ticket in event.unfinished if ticket <= event.last_started or ticket in life.stopping]


def raised_at_start(life: Life, event: ev.Died) -> bool:
    return isinstance(life.fatal_error, ev.StartFailed)


def is_last_start(life: Life, event: ev.Died) -> bool:
    return life.failed_starts + 1 >= MOST_FAILED_STARTS


def had_worked(life: Life, event: ev.Died) -> bool:
    slot = life.slot
    return bool(_started(life, event) or event.served_clients or slot.finished or slot.is_retired or slot.is_asleep)


def always_dies_idle(life: Life, event: ev.Died) -> bool:
    return life.idle_deaths + 1 >= MOST_IDLE_DEATHS


def often_dies_idle(life: Life, event: ev.Died) -> bool:
    return life.idle_deaths + 1 >= IDLE_DEATHS_UNTIL_DORMANT


def _fault(life: Life, ticket: int, event: ev.Died) -> Fault:
    if life.is_terminated:
        return Fault.TERMINATED
    if ticket in event.downloading:
        return Fault.DOWNLOAD_LOST
    stopping = life.stopping.get(ticket)
    if stopping and stopping.owes_interrupt:
        return Fault.INTERRUPTED
    if stopping and stopping.is_overdue:
        return Fault.TIMED_OUT
    if isinstance(life.fatal_error, ev.ContextLost):
        return Fault.CONTEXT_LOST
    return Fault.FROZEN if life.is_frozen else Fault.CRASHED


def _culprit(life: Life, started: list[int]) -> int | None:
    """Of tasks whose kernels were queued behind one another's, the one that the death is surely due to."""
    # The GPU has counted all before the first, and runs nothing of a later one until it has counted that.
    if started and (len(started) == 1 or isinstance(life.fatal_error, ev.ContextLost)):
        return started[0]
    # The last one's code may have crashed. Or torch may have aborted on meeting a fault of the first one's kernels.
    return None


def blame(life: Life, event: ev.Died) -> Instructions:
    if life.slot.state is STARTING:
        life.failed_starts += 1
    elif had_worked(life, event):
        life.idle_deaths = 0
    else:
        life.idle_deaths += 1
    started = _started(life, event)
    unstarted = tuple(ticket for ticket in event.unfinished if ticket not in started)
    instructions: Instructions = [ev.Requeue(unstarted)]
    lost = [*event.downloading, *started]
    spared = set() if life.is_terminated else set(event.may_rerun) - {_culprit(life, started), *life.stopping}
    instructions += [ev.Blame(ticket, _fault(life, ticket, event)) for ticket in lost if ticket not in spared]
    instructions.append(ev.FailStreams())
    instructions += [ev.Rerun(ticket) for ticket in lost if ticket in spared]
    if life.is_terminated:
        instructions.append(ev.CancelWaiting())
    if not life.slot.is_retired:  # or workers that each run one task would never back off
        life.slot.is_backing_off = False  # the streak stays, since the next worker has the same GPU
        life.back_off_until = NEVER
    life.forget_worker()
    return instructions


def blame_and_restart(life: Life, event: ev.Died) -> Instructions:
    return [*blame(life, event), ev.Launch()]


def blame_and_release(life: Life, event: ev.Died) -> Instructions:
    return [*blame(life, event), *pauses.release_device(life)]


def blame_and_await_room(life: Life, event: ev.Died) -> Instructions:
    error = life.fatal_error
    assert isinstance(error, ev.StartFailed)
    instructions = blame(life, event)
    life.failed_starts = 0
    return [*instructions, *pauses.await_room(life, error)]


def blame_and_give_up(life: Life, event: ev.Died) -> Instructions:
    return [*blame(life, event), ev.GiveUp()]
