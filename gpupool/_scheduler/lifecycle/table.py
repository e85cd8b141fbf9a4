"""Every transition of a worker's life. The conditions and actions that it names are in a module for each subject."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gpupool._scheduler import events as ev
from gpupool._scheduler.events import Event
from gpupool._scheduler.lifecycle import deaths, ending, limits, pauses, starts
from gpupool._scheduler.lifecycle.life import Instructions, Life
from gpupool._scheduler.model import DORMANT, ENDING, OUT, READY, STARTING, State


def _always(life: Life, event: Event) -> bool:
    return True


def _nothing(life: Life, event: Event) -> Instructions:
    return []


class Transition(NamedTuple):
    """A row of the table. The first that fits the event, the state and the condition is taken."""

    event: type[Event]
    condition: Callable[[Life, Any], bool]
    # From each state in which the row applies, to the next.
    moves: dict[State, State]
    # It sees the state from before the move.
    action: Callable[[Life, Any], Instructions]


_STAY = {STARTING: STARTING, READY: READY, ENDING: ENDING}
_STAY_ONCE_READY = {READY: READY, ENDING: ENDING}
# One that is still starting stays so, and its death counts as a failed start.
_TO_ENDING = {STARTING: STARTING, READY: ENDING, ENDING: ENDING}


def _once_ready_to(state: State) -> dict[State, State]:
    return {READY: state, ENDING: state}


# fmt: off
TRANSITIONS = [Transition(*row) for row in (
    # Starting.
    (ev.Needed,          _always,                    {DORMANT: STARTING},        starts.launch),
    (ev.Launched,        _always,                    {STARTING: STARTING},       limits.plan_freeze_check),
    (ev.LaunchFailed,    _always,                    {STARTING: OUT},            starts.give_up),
    (ev.LaunchPostponed, _always,                    {STARTING: DORMANT},        pauses.await_room),
    (ev.WaitingForRoom,  _always,                    _STAY,                      starts.mark_absent),
    (ev.StartFailed,     _always,                    _STAY,                      starts.keep_fatal_error),
    (ev.Ready,           starts.was_told_to_end,     {STARTING: ENDING},         starts.mark_started),
    (ev.Ready,           _always,                    {STARTING: READY},          starts.mark_started),
    # Time limits.
    (ev.MayBeWorking,    _always,                    _STAY,                      limits.start_watching),
    (ev.TimeCheck,       limits.batch_is_overdue,    _TO_ENDING,                 limits.kill_for_batch),
    (ev.TimeCheck,       limits.no_task_to_time,     _STAY,                      limits.watch_if_busy),
    (ev.TimeCheck,       limits.has_time_left,       _STAY,                      limits.check_at_limit),
    (ev.TimeCheck,       _always,                    _STAY,                      limits.confirm_overrun),
    # Freezes.
    (ev.FreezeCheck,     limits.is_frozen,           _TO_ENDING,                 limits.kill_frozen),
    (ev.FreezeCheck,     limits.is_held_up,          _STAY,                      limits.note_hold_up),
    (ev.FreezeCheck,     _always,                    _STAY,                      limits.forget_hold_up),
    # Stopping a task.
    (ev.Overran,         _always,                    _STAY,                      limits.stop_overdue),
    (ev.Interrupt,       limits.is_awaited,          _STAY,                      limits.stop_and_wait),
    (ev.Interrupt,       _always,                    _STAY,                      limits.stop_and_fail),
    (ev.Stopped,         _always,                    _STAY_ONCE_READY,           limits.end_stop),
    # OOM back-off.
    (ev.OutOfMemory,     pauses.is_backing_off,      _STAY,                      pauses.retry),
    (ev.OutOfMemory,     pauses.should_back_off,     _STAY,                      pauses.back_off_and_retry),
    (ev.OutOfMemory,     _always,                    _STAY,                      pauses.count_and_retry),
    (ev.HadMemory,       pauses.is_backing_off,      _STAY,                      _nothing),
    (ev.HadMemory,       _always,                    _STAY,                      pauses.end_oom_streak),
    (ev.BackOffOver,     _always,                    _STAY | {DORMANT: DORMANT}, pauses.end_back_off),
    # Idleness.
    (ev.IdleCheck,       pauses.is_long_idle,        {READY: ENDING},            pauses.send_to_sleep),
    (ev.IdleCheck,       _always,                    _STAY,                      pauses.note_idleness),
    # Ending.
    (ev.ShutdownWaits,   _always,                    _STAY,                      ending.plan_shutdown_check),
    (ev.ShutdownCheck,   ending.runs_expendable,     _STAY,                      ending.stop_expendable),
    (ev.ShutdownCheck,   _always,                    _STAY,                      ending.let_it_run),
    (ev.Dismiss,         _always,                    _TO_ENDING,                 ending.ask_to_exit),
    (ev.Terminate,       _always,                    _TO_ENDING,                 ending.terminate),
    (ev.Disconnected,    _always,                    _TO_ENDING,                 ending.kill),
    (ev.ContextLost,     _always,                    _TO_ENDING,                 ending.kill_for_error),
    (ev.GraceOver,       _always,                    _TO_ENDING,                 ending.kill_for_delay),
    # Death and restarts.
    (ev.Died,            pauses.may_have_room_later, {STARTING: DORMANT},        deaths.blame_and_await_room),
    (ev.Died,            deaths.raised_at_start,     dict.fromkeys(_STAY, OUT),  deaths.blame_and_give_up),
    (ev.Died,            pauses.was_sent_to_sleep,   {ENDING: DORMANT},          deaths.blame_and_release),
    (ev.Died,            deaths.is_last_start,       {STARTING: OUT},            deaths.blame_and_give_up),
    (ev.Died,            _always,                    {STARTING: STARTING},       deaths.blame_and_restart),
    (ev.Died,            deaths.had_worked,          _once_ready_to(STARTING),   deaths.blame_and_restart),
    (ev.Died,            deaths.always_dies_idle,    _once_ready_to(OUT),        deaths.blame_and_give_up),
    (ev.Died,            deaths.often_dies_idle,     _once_ready_to(DORMANT),    deaths.blame),
    (ev.Died,            _always,                    _once_ready_to(STARTING),   deaths.blame_and_restart),
)]
# fmt: on
