"""A worker's life, as a state machine: time-outs, freezes, interrupts, back-off, sleep, blame for a death, restarts.

    STARTING --> READY --> ENDING
        |          |          |
        +----------+----------+--dies--> STARTING again, DORMANT until there is work, or OUT of service

`table` is the whole of it, and `life` the state. The driver reports each event with the time, and carries out the
instructions in order. It also calls `due` when `deadline` has passed.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from gpupool._scheduler import events as ev
from gpupool._scheduler.events import Event
from gpupool._scheduler.lifecycle.life import EXIT_GRACE, EXPENDABLE_PATIENCE, NEVER, Instructions, Life
from gpupool._scheduler.lifecycle.table import TRANSITIONS, Transition
from gpupool._scheduler.model import State, WorkerSlot

__all__ = ["EXIT_GRACE", "EXPENDABLE_PATIENCE", "NEVER", "Lifecycle", "Record"]

HISTORY_LENGTH = 64
_BY_EVENT = {row.event: [other for other in TRANSITIONS if other.event is row.event] for row in TRANSITIONS}
# These recur while all is well, and would push the rest out of the history. They are kept if they lead to something.
_ROUTINE = ev.MayBeWorking, ev.TimeCheck, ev.FreezeCheck, ev.ShutdownWaits, ev.ShutdownCheck, ev.IdleCheck


class Record(NamedTuple):
    """One step of a worker's history."""

    time: float
    event: Event
    before: State
    after: State
    instructions: Instructions
    # The name that the user gave the task that it concerns, if any.
    task: str


class Lifecycle(Life):
    """A `Life` that takes events, moves by the table, and keeps a history."""

    def __init__(
        self, slot: WorkerSlot, all_slots: Sequence[WorkerSlot], task_timeout: float | None, idle_timeout: float | None
    ) -> None:
        super().__init__(slot, all_slots, task_timeout, idle_timeout)
        self.history: collections.deque[Record] = collections.deque(maxlen=HISTORY_LENGTH)
        self._summarise()

    def _summarise(self) -> None:
        """What the driver reads for every task, so that an ordinary one costs no event."""
        self.deadline = min(
            self.kill_at(),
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

    def _find_transition(self, event: Event) -> Transition:
        for row in _BY_EVENT[type(event)]:
            if self.slot.state in row.moves and row.condition(self, event):
                return row
        raise AssertionError(f"{event} cannot happen to a worker that is {self.slot.state.value}")

    def due(self, now: float, activity: ev.Activity) -> list[Event]:
        """The events to report for the deadlines that have passed."""
        deadlines: list[tuple[float, Event]] = [
            (self.kill_at(), ev.GraceOver()),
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
        if ticket in self.stopping:
            events.append(ev.Stopped(ticket))
        return events
