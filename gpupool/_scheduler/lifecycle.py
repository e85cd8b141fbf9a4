"""A worker's life, as a state machine: time-outs, freezes, interrupts, back-off, sleep, blame for a death, restarts.

    STARTING --> READY --> ENDING
        |          |          |
        +----------+----------+--dies--> STARTING again, DORMANT until there is work, or OUT of service

`TRANSITIONS` is the whole of it, and the conditions and actions that it names stand above it. The driver reports each
event with the time, and carries out the instructions in order. It also calls `due` when `deadline` has passed.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpupool._scheduler import events as ev
from gpupool._scheduler.events import Event, Fault, Instruction
from gpupool._scheduler.model import DORMANT, ENDING, OOMS_UNTIL_BACK_OFF, OUT, READY, STARTING, State, WorkerSlot

# Seconds before a worker is killed: once it has been told to exit, and once its task is overdue.
EXIT_GRACE = 5.0
OVERDUE_GRACE = 0.5
# Seconds that a running task gets to finish by itself, when nobody will read its result.
EXPENDABLE_PATIENCE = 1.0
LONGEST_BACK_OFF = 1024.0
# Seconds beyond `task_timeout` that a worker which is not suspended may leave a task unstarted.
START_PATIENCE = 300.0
SHORTEST_FREEZE_CHECK = 0.5
LONGEST_WAIT_FOR_ROOM = 60.0
IDLE_CHECKS_PER_TIMEOUT = 8
SHORTEST_IDLE_CHECK = 0.02

# Deaths in a row.
MOST_FAILED_STARTS = 3
IDLE_DEATHS_UNTIL_DORMANT = 3
MOST_IDLE_DEATHS = 20

HISTORY_LENGTH = 64
NEVER = math.inf

Instructions = list[Instruction]


class Record(NamedTuple):
    """One step of a worker's history."""

    time: float
    event: Event
    before: State
    after: State
    instructions: Instructions
    # The name that the user gave the task that it concerns, if any.
    task: str


class Lifecycle:
    """The life of one rank's workers, one after another.

    Nothing else assigns its fields, or its slot's `state`, `is_absent`, `is_asleep`, `oom_streak` and `is_backing_off`.
    """

    def __init__(
        self, slot: WorkerSlot, all_slots: Sequence[WorkerSlot], task_timeout: float | None, idle_timeout: float | None
    ) -> None:
        self.slot = slot
        self._other_slots = [other for other in all_slots if other is not slot]
        # The pool's, which holds for batches and for tasks that have none of their own.
        self.timeout = task_timeout or NEVER
        self.idle_timeout = idle_timeout or NEVER
        self.history: collections.deque[Record] = collections.deque(maxlen=HISTORY_LENGTH)
        # The time of the event that is being handled.
        self.now = 0.0
        # Deaths in a row: while starting, and without having begun any work.
        self.failed_starts = 0
        self.idle_deaths = 0
        # Whether any of its workers has been ready. How often since then its GPU has had no room, and the last reason.
        self.has_started = False
        self.refusals = 0
        self.obstacle = ""
        self.back_off_until = NEVER
        self.forget_worker()
        self._summarise()

    def forget_worker(self) -> None:
        """Reset all that belongs to one process."""
        # The ticket that has been told to stop, or 0, and whether that was for its time limit.
        self.stopping = 0
        self.is_overdue = False
        # Whether it was for an interrupt, of which its receiver has yet to be told.
        self.owes_interrupt = False
        self.is_terminated = False
        self.is_frozen = False
        # What the last look for a freeze found if it was held up, and the time of the first look that found the same.
        self.last_seen: tuple[int, ev.Activity] | None = None
        self.still_since = NEVER
        # Its slot's `last_assigned` if the last look found it idle, and the time of the first look that found the same.
        self.idle_after: int | None = None
        self.idle_since = NEVER
        self.idle_check_at = NEVER
        self.fatal_error: ev.StartFailed | ev.ContextLost | None = None
        self.kill_at = NEVER
        self.time_check_at = NEVER
        self.freeze_check_at = NEVER
        self.shutdown_check_at = NEVER

    def _summarise(self) -> None:
        """What the driver reads for every task, so that an ordinary one costs no event."""
        self.deadline = min(
            self.kill_at,
            self.time_check_at,
            self.freeze_check_at,
            self.shutdown_check_at,
            self.back_off_until,
            self.idle_check_at,
        )
        # Whether to report `MayBeWorking`.
        self.needs_time_check = self.timeout != NEVER and self.time_check_at == NEVER
        # Whether to ask `at_task_end` even about a task that had memory enough.
        self.follows_tasks = bool(self.stopping or self.slot.oom_streak)

    def handle(self, event: Event, now: float, task: str = "") -> Instructions:
        self.now = now
        before = self.slot.state
        transition = self._find_transition(event)
        instructions = transition.action(self, event)
        self.slot.state = transition.moves[before]
        self._summarise()
        if instructions or not isinstance(event, _ROUTINE):
            self.history.append(Record(now, event, before, self.slot.state, instructions, task))
        return instructions

    def _find_transition(self, event: Event) -> "Transition":
        for row in _BY_EVENT[type(event)]:
            if self.slot.state in row.moves and row.condition(self, event):
                return row
        raise AssertionError(f"{event} cannot happen to a worker that is {self.slot.state.value}")

    def due(self, now: float, activity: ev.Activity) -> list[Event]:
        """The events to report for the deadlines that have passed."""
        deadlines: list[tuple[float, Event]] = [
            (self.kill_at, ev.GraceOver()),
            (self.shutdown_check_at, ev.ShutdownCheck(activity)),
            (self.back_off_until, ev.BackOffOver()),
            (self.time_check_at, ev.TimeCheck(activity)),
            (self.freeze_check_at, ev.FreezeCheck(activity)),
            (self.idle_check_at, ev.IdleCheck()),
        ]
        return [event for deadline, event in deadlines if deadline <= now]

    def at_task_end(self, ticket: int, out_of_memory: bool) -> list[Event]:
        """The events to report for a task that is done."""
        events: list[Event] = []
        if out_of_memory:
            events.append(ev.OutOfMemory(ticket))
        elif self.slot.oom_streak:
            events.append(ev.HadMemory())
        if ticket == self.stopping:
            events.append(ev.Stopped(ticket))
        return events

    def shortest_timeout(self) -> float:
        """Of all that the worker may start without the caller's knowledge."""
        return min([self.timeout, *(task.timeout for task in self.slot.queue if task.timeout is not None)])

    def has_healthy_peer(self) -> bool:
        return any(slot.is_healthy() for slot in self._other_slots)

    def peers(self, on_same_device: bool) -> list[WorkerSlot]:
        return [slot for slot in self._other_slots if (slot.device == self.slot.device) == on_same_device]

    def kill_after(self, grace: float) -> None:
        """An earlier deadline stands."""
        self.kill_at = min(self.kill_at, self.now + grace)


def _always(life: Lifecycle, event: Event) -> bool:
    return True


def _nothing(life: Lifecycle, event: Event) -> Instructions:
    return []


# Starting.


def _was_told_to_end(life: Lifecycle, event: ev.Ready) -> bool:
    return life.kill_at != NEVER


def _mark_started(life: Lifecycle, event: ev.Ready) -> Instructions:
    life.failed_starts = life.refusals = 0
    life.has_started = True
    life.slot.is_absent = False
    _plan_idle_check(life)
    return []


def _mark_absent(life: Lifecycle, event: ev.WaitingForRoom) -> Instructions:
    life.slot.is_absent = True
    return []


def _keep_fatal_error(life: Lifecycle, event: ev.StartFailed) -> Instructions:
    life.fatal_error = event
    return []


def _launch(life: Lifecycle, event: ev.Needed) -> Instructions:
    life.slot.is_asleep = False
    return [ev.Launch()]


def _give_up(life: Lifecycle, event: ev.LaunchFailed) -> Instructions:
    return [ev.GiveUp()]


# Time limits. Tasks and batches start without the caller's knowledge, so the status page is read at the earliest
# moment at which one could be overdue.


def _limit(life: Lifecycle, activity: ev.Activity) -> float:
    return life.timeout if activity.is_in_batch or activity.timeout is None else activity.timeout


def _has_time_left(life: Lifecycle, event: ev.TimeCheck) -> bool:
    return life.now < event.activity.since + _limit(life, event.activity)


def _batch_is_overdue(life: Lifecycle, event: ev.TimeCheck) -> bool:
    return event.activity.is_in_batch and not _has_time_left(life, event)


def _no_task_to_time(life: Lifecycle, event: ev.TimeCheck) -> bool:
    return not event.activity.ticket or bool(life.stopping)


def _start_watching(life: Lifecycle, event: ev.MayBeWorking) -> Instructions:
    timeout = min(life.timeout, event.timeout or NEVER)
    life.time_check_at = min(life.time_check_at, life.now + timeout)
    life.freeze_check_at = min(life.freeze_check_at, _next_freeze_check(life, timeout))
    return []


def _kill_for_batch(life: Lifecycle, event: ev.TimeCheck) -> Instructions:
    """A batch has no one task to stop, so its worker goes."""
    life.time_check_at = NEVER
    return [ev.Kill()]


def _watch_if_busy(life: Lifecycle, event: ev.TimeCheck) -> Instructions:
    life.time_check_at = life.now + life.shortest_timeout() if life.slot.queue else NEVER
    return []


def _check_at_limit(life: Lifecycle, event: ev.TimeCheck) -> Instructions:
    overdue_at = event.activity.since + _limit(life, event.activity)
    life.time_check_at = min(overdue_at, life.now + life.shortest_timeout())
    return []


def _confirm_overrun(life: Lifecycle, event: ev.TimeCheck) -> Instructions:
    """The task may have returned a moment ago, and the status page of a worker on another machine lags."""
    life.time_check_at = life.now + life.shortest_timeout()
    return [ev.ConfirmOverrun(event.activity.ticket)]


# Freezes. Outside a task's own code no time limit runs, and a worker may be slow for good reasons. So with a
# `task_timeout`, each is looked at now and then, and is frozen if it is found held up in one place for long enough.
# That is the limit of the task that it has started, or else the shortest that it is under.


def _progress(life: Lifecycle, event: ev.FreezeCheck) -> tuple[int, ev.Activity]:
    return life.slot.finished, event.activity


def _is_held_up(life: Lifecycle, event: ev.FreezeCheck) -> bool:
    activity = event.activity
    is_working = activity.ticket or activity.is_in_batch
    return activity.is_suspended or bool(life.slot.queue and not is_working)


def _has_moved(life: Lifecycle, event: ev.FreezeCheck) -> bool:
    return _progress(life, event) != life.last_seen


def _is_frozen(life: Lifecycle, event: ev.FreezeCheck) -> bool:
    activity = event.activity
    limit = _limit(life, activity) if activity.ticket else life.shortest_timeout()
    patience = limit if activity.is_suspended else limit + START_PATIENCE
    return _is_held_up(life, event) and not _has_moved(life, event) and life.now >= life.still_since + patience


def _next_freeze_check(life: Lifecycle, timeout: float) -> float:
    return life.now + max(timeout / 2, SHORTEST_FREEZE_CHECK)


def _plan_freeze_check(life: Lifecycle, event: Event) -> Instructions:
    life.freeze_check_at = _next_freeze_check(life, life.shortest_timeout())
    if life.freeze_check_at == NEVER:  # nobody will see whether it moves from here on
        life.last_seen = None
    return []


def _note_hold_up(life: Lifecycle, event: ev.FreezeCheck) -> Instructions:
    if _has_moved(life, event):
        life.last_seen = _progress(life, event)
        life.still_since = life.now
    return _plan_freeze_check(life, event)


def _forget_hold_up(life: Lifecycle, event: ev.FreezeCheck) -> Instructions:
    life.last_seen = None
    return _plan_freeze_check(life, event)


def _kill_frozen(life: Lifecycle, event: ev.FreezeCheck) -> Instructions:
    life.is_frozen = True
    life.freeze_check_at = NEVER
    return [ev.Kill()]


# Stopping a task.


def _stop(life: Lifecycle, ticket: int, grace: float) -> Instructions:
    life.kill_after(grace)
    if life.stopping == ticket:
        return [ev.SendNoMore()]
    life.stopping = ticket
    life.is_overdue = life.owes_interrupt = False
    return [ev.SignalStop(ticket), ev.SendNoMore()]


def _stop_overdue(life: Lifecycle, event: ev.Overran) -> Instructions:
    """Its error waits until it has stopped or been killed, since only then is its stack there."""
    instructions = _stop(life, event.ticket, OVERDUE_GRACE)
    life.is_overdue = True
    return instructions


def _is_awaited(life: Lifecycle, event: ev.Interrupt) -> bool:
    return event.is_awaited


def _stop_and_wait(life: Lifecycle, event: ev.Interrupt) -> Instructions:
    instructions = _stop(life, event.ticket, event.grace)
    life.owes_interrupt = True
    return instructions


def _stop_and_fail(life: Lifecycle, event: ev.Interrupt) -> Instructions:
    instructions = _stop(life, event.ticket, event.grace)
    life.owes_interrupt = False
    return [*instructions, ev.FailAsInterrupted(event.ticket)]


def _end_stop(life: Lifecycle, event: ev.Stopped) -> Instructions:
    instructions: Instructions = [ev.DiscardStack()]
    if life.owes_interrupt:
        instructions.append(ev.FailAsInterrupted(event.ticket))
    elif life.is_overdue:
        instructions = [ev.FailAsTimedOut(event.ticket)]
    life.stopping = 0
    life.is_overdue = life.owes_interrupt = False
    return instructions


def _end_stop_and_spare(life: Lifecycle, event: ev.Stopped) -> Instructions:
    life.kill_at = NEVER
    return _end_stop(life, event)


# OOM back-off. A GPU that somebody else has filled fails tasks faster than the others can finish them.


def _is_backing_off(life: Lifecycle, event: Event) -> bool:
    return life.slot.is_backing_off


def _should_back_off(life: Lifecycle, event: ev.OutOfMemory) -> bool:
    return life.slot.oom_streak + 1 >= OOMS_UNTIL_BACK_OFF and life.has_healthy_peer()


def _retry(life: Lifecycle, event: ev.OutOfMemory) -> Instructions:
    if event.ticket == life.stopping:  # `Stopped` follows, and decides
        return []
    return [ev.RetryIfAllowed(event.ticket)]


def _count_and_retry(life: Lifecycle, event: ev.OutOfMemory) -> Instructions:
    life.slot.oom_streak += 1
    return _retry(life, event)


def _back_off_and_retry(life: Lifecycle, event: ev.OutOfMemory) -> Instructions:
    retry = _count_and_retry(life, event)
    doublings = life.slot.oom_streak - OOMS_UNTIL_BACK_OFF
    seconds = float(min(LONGEST_BACK_OFF, 2**doublings))
    life.slot.is_backing_off = True
    life.back_off_until = life.now + seconds
    return [ev.BackOff(seconds, is_first=doublings == 0), *retry]


def _end_oom_streak(life: Lifecycle, event: ev.HadMemory) -> Instructions:
    life.slot.oom_streak = 0
    return []


def _end_back_off(life: Lifecycle, event: ev.BackOffOver) -> Instructions:
    life.slot.is_backing_off = False
    life.back_off_until = NEVER
    return []


# Idleness. Looking now and then costs a task nothing, as setting a deadline after each would.


def _plan_idle_check(life: Lifecycle) -> None:
    life.idle_check_at = life.now + max(life.idle_timeout / IDLE_CHECKS_PER_TIMEOUT, SHORTEST_IDLE_CHECK)


def _is_in_use(life: Lifecycle) -> bool:
    """Clients count even while they are silent, since their calls could not wake it."""
    slot = life.slot
    return bool(slot.queue or slot.open_streams or slot.has_clients or slot.group)


def _is_long_idle(life: Lifecycle, event: ev.IdleCheck) -> bool:
    has_had_nothing = life.idle_after == life.slot.last_assigned and not _is_in_use(life)
    return has_had_nothing and life.now >= life.idle_since + life.idle_timeout


def _note_idleness(life: Lifecycle, event: ev.IdleCheck) -> Instructions:
    if _is_in_use(life):
        life.idle_after = None
    elif life.idle_after != life.slot.last_assigned:
        life.idle_after = life.slot.last_assigned
        life.idle_since = life.now
    _plan_idle_check(life)
    return []


def _send_to_sleep(life: Lifecycle, event: ev.IdleCheck) -> Instructions:
    life.slot.is_asleep = True
    life.idle_check_at = NEVER
    return _ask_to_exit(life, ev.Dismiss(EXIT_GRACE))


def _was_sent_to_sleep(life: Lifecycle, event: ev.Died) -> bool:
    return life.slot.is_asleep


def _release_device(life: Lifecycle) -> Instructions:
    is_last = all(slot.state in (DORMANT, OUT) for slot in life.peers(on_same_device=True))
    return [ev.ReleaseDevice()] if is_last else []


# A GPU that has no room for a worker.


def _may_have_room_later(life: Lifecycle, event: ev.Died) -> bool:
    """Not if it seems to be the pool itself that asks too much: too many workers, or too large an initializer."""
    error = life.fatal_error
    if not (isinstance(error, ev.StartFailed) and error.is_gpu_full):
        return False
    is_ours = any(slot.state in (READY, ENDING) for slot in life.peers(on_same_device=True))
    may_fit = not error.in_initializer or any(slot.is_healthy() for slot in life.peers(on_same_device=False))
    return life.has_started or (may_fit and not is_ours)


def _await_room(life: Lifecycle, event: ev.LaunchPostponed | ev.StartFailed) -> Instructions:
    seconds = float(min(LONGEST_WAIT_FOR_ROOM, 2**life.refusals))
    life.refusals += 1
    life.obstacle = event.summary
    life.slot.is_absent = life.slot.is_asleep = life.slot.is_backing_off = True
    life.back_off_until = life.now + seconds
    return [*_release_device(life), ev.AwaitRoom(seconds, is_first=life.refusals == 1)]


# Ending.


def _runs_expendable(life: Lifecycle, event: ev.ShutdownCheck) -> bool:
    return event.activity.is_expendable


def _plan_shutdown_check(life: Lifecycle, event: ev.ShutdownWaits) -> Instructions:
    life.shutdown_check_at = min(life.shutdown_check_at, life.now + EXPENDABLE_PATIENCE)
    return []


def _stop_expendable(life: Lifecycle, event: ev.ShutdownCheck) -> Instructions:
    life.shutdown_check_at = NEVER
    return [ev.InterruptCall(event.activity.ticket, OVERDUE_GRACE)]


def _let_it_run(life: Lifecycle, event: ev.ShutdownCheck) -> Instructions:
    life.shutdown_check_at = NEVER
    return []


def _ask_to_exit(life: Lifecycle, event: ev.Dismiss) -> Instructions:
    life.kill_after(event.grace)
    return [ev.AskToExit()]


def _terminate(life: Lifecycle, event: ev.Terminate) -> Instructions:
    life.is_terminated = True
    life.kill_after(EXIT_GRACE)
    return [ev.Kill() if event.kill else ev.SendSigterm()]


def _kill(life: Lifecycle, event: ev.Disconnected) -> Instructions:
    return [ev.Kill()]


def _kill_for_error(life: Lifecycle, event: ev.ContextLost) -> Instructions:
    life.fatal_error = event
    return [ev.Kill()]


def _kill_for_delay(life: Lifecycle, event: ev.GraceOver) -> Instructions:
    life.kill_at = NEVER
    return [ev.Kill()]


# Death. It costs the tasks that had started, and nothing that was only sent to the worker.


def _started(life: Lifecycle, event: ev.Died) -> list[int]:
    """One that was told to stop counts, even if it had only been claimed: it must not run elsewhere."""
    return [ticket for ticket in event.unfinished if ticket <= event.last_started or ticket == life.stopping]


def _raised_at_start(life: Lifecycle, event: ev.Died) -> bool:
    return isinstance(life.fatal_error, ev.StartFailed)


def _is_last_start(life: Lifecycle, event: ev.Died) -> bool:
    return life.failed_starts + 1 >= MOST_FAILED_STARTS


def _had_worked(life: Lifecycle, event: ev.Died) -> bool:
    slot = life.slot
    return bool(_started(life, event) or event.served_clients or slot.finished or slot.is_retired or slot.is_asleep)


def _always_dies_idle(life: Lifecycle, event: ev.Died) -> bool:
    return life.idle_deaths + 1 >= MOST_IDLE_DEATHS


def _often_dies_idle(life: Lifecycle, event: ev.Died) -> bool:
    return life.idle_deaths + 1 >= IDLE_DEATHS_UNTIL_DORMANT


def _fault(life: Lifecycle, ticket: int, event: ev.Died) -> Fault:
    if life.is_terminated:
        return Fault.TERMINATED
    if ticket in event.downloading:
        return Fault.DOWNLOAD_LOST
    if life.owes_interrupt and ticket == life.stopping:
        return Fault.INTERRUPTED
    if life.is_overdue and ticket == life.stopping:
        return Fault.TIMED_OUT
    if isinstance(life.fatal_error, ev.ContextLost):
        return Fault.CONTEXT_LOST
    return Fault.FROZEN if life.is_frozen else Fault.CRASHED


def _blame(life: Lifecycle, event: ev.Died) -> Instructions:
    if life.slot.state is STARTING:
        life.failed_starts += 1
    elif _had_worked(life, event):
        life.idle_deaths = 0
    else:
        life.idle_deaths += 1
    started = _started(life, event)
    unstarted = tuple(ticket for ticket in event.unfinished if ticket not in started)
    instructions: Instructions = [ev.Requeue(unstarted)]
    for ticket in [*event.downloading, *started]:
        instructions.append(ev.Blame(ticket, _fault(life, ticket, event)))
    instructions.append(ev.FailStreams())
    if life.is_terminated:
        instructions.append(ev.CancelWaiting())
    if not life.slot.is_retired:  # or workers that each run one task would never back off
        life.slot.is_backing_off = False  # the streak stays, since the next worker has the same GPU
        life.back_off_until = NEVER
    life.forget_worker()
    return instructions


def _blame_and_restart(life: Lifecycle, event: ev.Died) -> Instructions:
    return [*_blame(life, event), ev.Launch()]


def _blame_and_release(life: Lifecycle, event: ev.Died) -> Instructions:
    return [*_blame(life, event), *_release_device(life)]


def _blame_and_await_room(life: Lifecycle, event: ev.Died) -> Instructions:
    error = life.fatal_error
    assert isinstance(error, ev.StartFailed)
    instructions = _blame(life, event)
    life.failed_starts = 0
    return [*instructions, *_await_room(life, error)]


def _blame_and_give_up(life: Lifecycle, event: ev.Died) -> Instructions:
    return [*_blame(life, event), ev.GiveUp()]


class Transition(NamedTuple):
    """A row of the table. The first that fits the event, the state and the condition is taken."""

    event: type[Event]
    condition: Callable[[Lifecycle, Any], bool]
    # From each state in which the row applies, to the next.
    moves: dict[State, State]
    # It sees the state from before the move.
    action: Callable[[Lifecycle, Any], Instructions]


_STAY = {STARTING: STARTING, READY: READY, ENDING: ENDING}
# One that is still starting stays so, and its death counts as a failed start.
_TO_ENDING = {STARTING: STARTING, READY: ENDING, ENDING: ENDING}


def _once_ready_to(state: State) -> dict[State, State]:
    return {READY: state, ENDING: state}


# fmt: off
TRANSITIONS = [Transition(*row) for row in (
    # Starting.
    (ev.Needed,          _always,              {DORMANT: STARTING},        _launch),
    (ev.Launched,        _always,              {STARTING: STARTING},       _plan_freeze_check),
    (ev.LaunchFailed,    _always,              {STARTING: OUT},            _give_up),
    (ev.LaunchPostponed, _always,              {STARTING: DORMANT},        _await_room),
    (ev.WaitingForRoom,  _always,              _STAY,                      _mark_absent),
    (ev.StartFailed,     _always,              _STAY,                      _keep_fatal_error),
    (ev.Ready,           _was_told_to_end,     {STARTING: ENDING},         _mark_started),
    (ev.Ready,           _always,              {STARTING: READY},          _mark_started),
    # Time limits.
    (ev.MayBeWorking,    _always,              _STAY,                      _start_watching),
    (ev.TimeCheck,       _batch_is_overdue,    _TO_ENDING,                 _kill_for_batch),
    (ev.TimeCheck,       _no_task_to_time,     _STAY,                      _watch_if_busy),
    (ev.TimeCheck,       _has_time_left,       _STAY,                      _check_at_limit),
    (ev.TimeCheck,       _always,              _STAY,                      _confirm_overrun),
    # Freezes.
    (ev.FreezeCheck,     _is_frozen,           _TO_ENDING,                 _kill_frozen),
    (ev.FreezeCheck,     _is_held_up,          _STAY,                      _note_hold_up),
    (ev.FreezeCheck,     _always,              _STAY,                      _forget_hold_up),
    # Stopping a task.
    (ev.Overran,         _always,              _STAY,                      _stop_overdue),
    (ev.Interrupt,       _is_awaited,          _STAY,                      _stop_and_wait),
    (ev.Interrupt,       _always,              _STAY,                      _stop_and_fail),
    (ev.Stopped,         _always,              {READY: READY},             _end_stop_and_spare),
    (ev.Stopped,         _always,              {ENDING: ENDING},           _end_stop),
    # OOM back-off.
    (ev.OutOfMemory,     _is_backing_off,      _STAY,                      _retry),
    (ev.OutOfMemory,     _should_back_off,     _STAY,                      _back_off_and_retry),
    (ev.OutOfMemory,     _always,              _STAY,                      _count_and_retry),
    (ev.HadMemory,       _is_backing_off,      _STAY,                      _nothing),
    (ev.HadMemory,       _always,              _STAY,                      _end_oom_streak),
    (ev.BackOffOver,     _always,              _STAY | {DORMANT: DORMANT}, _end_back_off),
    # Idleness.
    (ev.IdleCheck,       _is_long_idle,        {READY: ENDING},            _send_to_sleep),
    (ev.IdleCheck,       _always,              _STAY,                      _note_idleness),
    # Ending.
    (ev.ShutdownWaits,   _always,              _STAY,                      _plan_shutdown_check),
    (ev.ShutdownCheck,   _runs_expendable,     _STAY,                      _stop_expendable),
    (ev.ShutdownCheck,   _always,              _STAY,                      _let_it_run),
    (ev.Dismiss,         _always,              _TO_ENDING,                 _ask_to_exit),
    (ev.Terminate,       _always,              _TO_ENDING,                 _terminate),
    (ev.Disconnected,    _always,              _TO_ENDING,                 _kill),
    (ev.ContextLost,     _always,              _TO_ENDING,                 _kill_for_error),
    (ev.GraceOver,       _always,              _TO_ENDING,                 _kill_for_delay),
    # Death and restarts.
    (ev.Died,            _may_have_room_later, {STARTING: DORMANT},        _blame_and_await_room),
    (ev.Died,            _raised_at_start,     dict.fromkeys(_STAY, OUT),  _blame_and_give_up),
    (ev.Died,            _was_sent_to_sleep,   {ENDING: DORMANT},          _blame_and_release),
    (ev.Died,            _is_last_start,       {STARTING: OUT},            _blame_and_give_up),
    (ev.Died,            _always,              {STARTING: STARTING},       _blame_and_restart),
    (ev.Died,            _had_worked,          _once_ready_to(STARTING),   _blame_and_restart),
    (ev.Died,            _always_dies_idle,    _once_ready_to(OUT),        _blame_and_give_up),
    (ev.Died,            _often_dies_idle,     _once_ready_to(DORMANT),    _blame),
    (ev.Died,            _always,              _once_ready_to(STARTING),   _blame_and_restart),
)]
# fmt: on

_BY_EVENT = {row.event: [other for other in TRANSITIONS if other.event is row.event] for row in TRANSITIONS}
# These recur while all is well, and would push the rest out of the history. They are kept if they lead to something.
_ROUTINE = ev.MayBeWorking, ev.TimeCheck, ev.FreezeCheck, ev.ShutdownWaits, ev.ShutdownCheck, ev.IdleCheck
