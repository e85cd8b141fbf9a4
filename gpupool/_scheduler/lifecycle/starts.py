"""The rules for launching a worker, until it is ready."""

from gpupool._scheduler import events as ev
from gpupool._scheduler.lifecycle import pauses
from gpupool._scheduler.lifecycle.life import NEVER, Instructions, Life


def was_told_to_end(life: Life, event: ev.Ready) -> bool:
    return life.exit_by != NEVER


def mark_started(life: Life, event: ev.Ready) -> Instructions:
    life.failed_starts = life.refusals = 0
    life.has_started = True
    life.slot.is_absent = False
    pauses.plan_idle_check(life)
    return []


def mark_absent(life: Life, event: ev.WaitingForRoom) -> Instructions:
    life.slot.is_absent = True
    return []


def keep_fatal_error(life: Life, event: ev.StartFailed) -> Instructions:
    life.fatal_error = event
    return []


def launch(life: Life, event: ev.Needed) -> Instructions:
    life.slot.is_asleep = False
    return [ev.Launch()]


def give_up(life: Life, event: ev.LaunchFailed) -> Instructions:
    return [ev.GiveUp()]
