"""The rules for time limits and freezes, and for stopping a task that is overdue or interrupted."""

from gpupool._scheduler import events as ev
from gpupool._scheduler.events import Event
from gpupool._scheduler.lifecycle.life import NEVER, OVERDUE_GRACE, Instructions, Life, Stopping

# Seconds beyond `task_timeout` that a worker which is not suspended may leave a task unstarted.
START_PATIENCE = 300.0
SHORTEST_FREEZE_CHECK = 0.5


# Time limits. Tasks and batches start without the caller's knowledge, so the status page is read at the earliest
# moment at which one could be overdue.


def _limit(life: Life, activity: ev.Activity) -> float:
    return life.timeout if activity.is_in_batch or activity.timeout is None else activity.timeout


def has_time_left(life: Life, event: ev.TimeCheck) -> bool:
    return life.now < event.activity.since + _limit(life, event.activity)


def batch_is_overdue(life: Life, event: ev.TimeCheck) -> bool:
    return event.activity.is_in_batch and not has_time_left(life, event)


def no_task_to_time(life: Life, event: ev.TimeCheck) -> bool:
    return not event.activity.ticket or bool(life.stopping)


def start_watching(life: Life, event: ev.MayBeWorking) -> Instructions:
    timeout = min(life.timeout, event.timeout or NEVER)
    life.time_check_at = min(life.time_check_at, life.now + timeout)
    life.freeze_check_at = min(life.freeze_check_at, _next_freeze_check(life, timeout))
    return []


def kill_for_batch(life: Life, event: ev.TimeCheck) -> Instructions:
    """A batch has no one task to stop, so its worker goes."""
    life.time_check_at = NEVER
    return [ev.Kill()]


def watch_if_busy(life: Life, event: ev.TimeCheck) -> Instructions:
    life.time_check_at = life.now + life.shortest_timeout() if life.slot.queue else NEVER
    return []


def check_at_limit(life: Life, event: ev.TimeCheck) -> Instructions:
    overdue_at = event.activity.since + _limit(life, event.activity)
    life.time_check_at = min(overdue_at, life.now + life.shortest_timeout())
    return []


def confirm_overrun(life: Life, event: ev.TimeCheck) -> Instructions:
    """The task may have returned a moment ago, and the status page of a worker on another machine lags."""
    life.time_check_at = life.now + life.shortest_timeout()
    return [ev.ConfirmOverrun(event.activity.ticket)]


# Freezes. Outside a task's own code no time limit runs, and a worker may be slow for good reasons. So with a
# `task_timeout`, each is looked at now and then, and is frozen if it is found held up in one place for long enough.
# That is the limit of the task that it has started, or else the shortest that it is under.


def _progress(life: Life, event: ev.FreezeCheck) -> tuple[int, ev.Activity]:
    return life.slot.finished, event.activity


def is_held_up(life: Life, event: ev.FreezeCheck) -> bool:
    activity = event.activity
    is_working = activity.ticket or activity.is_in_batch
    return activity.is_suspended or bool(life.slot.queue and not is_working)


def _has_moved(life: Life, event: ev.FreezeCheck) -> bool:
    return _progress(life, event) != life.last_seen


def is_frozen(life: Life, event: ev.FreezeCheck) -> bool:
    activity = event.activity
    limit = _limit(life, activity) if activity.ticket else life.shortest_timeout()
    patience = limit if activity.is_suspended else limit + START_PATIENCE
    return is_held_up(life, event) and not _has_moved(life, event) and life.now >= life.still_since + patience


def _next_freeze_check(life: Life, timeout: float) -> float:
    return life.now + max(timeout / 2, SHORTEST_FREEZE_CHECK)


def plan_freeze_check(life: Life, event: Event) -> Instructions:
    life.freeze_check_at = _next_freeze_check(life, life.shortest_timeout())
    if life.freeze_check_at == NEVER:  # nobody will see whether it moves from here on
        life.last_seen = None
    return []


def note_hold_up(life: Life, event: ev.FreezeCheck) -> Instructions:
    if _has_moved(life, event):
        life.last_seen = _progress(life, event)
        life.still_since = life.now
    return plan_freeze_check(life, event)


def forget_hold_up(life: Life, event: ev.FreezeCheck) -> Instructions:
    life.last_seen = None
    return plan_freeze_check(life, event)


def kill_frozen(life: Life, event: ev.FreezeCheck) -> Instructions:
    life.is_frozen = True
    life.freeze_check_at = NEVER
    return [ev.Kill()]


# Stopping a task.


def _stop(life: Life, ticket: int, grace: float) -> Instructions:
    """An earlier deadline stands. A signal is for every task up to its own, and a second would break into clean-up."""
    is_signalled = ticket <= max(life.stopping, default=0)
    stopping = life.stopping.setdefault(ticket, Stopping())
    stopping.kill_at = min(stopping.kill_at, life.now + grace)
    return [ev.SendNoMore()] if is_signalled else [ev.SignalStop(ticket), ev.SendNoMore()]


def stop_overdue(life: Life, event: ev.Overran) -> Instructions:
    """Its error waits until it has stopped or been killed, since only then is its stack there."""
    instructions = _stop(life, event.ticket, OVERDUE_GRACE)
    life.stopping[event.ticket].is_overdue = True
    return instructions


def is_awaited(life: Life, event: ev.Interrupt) -> bool:
    return event.is_awaited


def stop_and_wait(life: Life, event: ev.Interrupt) -> Instructions:
    instructions = _stop(life, event.ticket, event.grace)
    life.stopping[event.ticket].owes_interrupt = True
    return instructions


def stop_and_fail(life: Life, event: ev.Interrupt) -> Instructions:
    instructions = _stop(life, event.ticket, event.grace)
    life.stopping[event.ticket].owes_interrupt = False
    return [*instructions, ev.FailAsInterrupted(event.ticket)]


def end_stop(life: Life, event: ev.Stopped) -> Instructions:
    stopped = life.stopping.pop(event.ticket)
    if stopped.is_overdue and not stopped.owes_interrupt:
        return [ev.FailAsTimedOut(event.ticket)]
    # The last stack that was dumped is a later task's, if that is still to stop.
    instructions: Instructions = [] if life.stopping else [ev.DiscardStack()]
    if stopped.owes_interrupt:
        instructions.append(ev.FailAsInterrupted(event.ticket))
    return instructions
