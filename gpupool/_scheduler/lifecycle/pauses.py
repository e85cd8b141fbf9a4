"""The rules by which a rank pauses: when its tasks run out of memory, it is idle, or its GPU has no room."""

from gpupool._scheduler import events as ev
from gpupool._scheduler.events import Event
from gpupool._scheduler.lifecycle import ending
from gpupool._scheduler.lifecycle.life import EXIT_GRACE, NEVER, Instructions, Life
from gpupool._scheduler.model import DORMANT, ENDING, OOMS_UNTIL_BACK_OFF, OUT, READY

LONGEST_BACK_OFF = 1024.0
LONGEST_WAIT_FOR_ROOM = 60.0
IDLE_CHECKS_PER_TIMEOUT = 8
SHORTEST_IDLE_CHECK = 0.02


# OOM back-off. A GPU that somebody else has filled fails tasks faster than the others can finish them.


def is_backing_off(life: Life, event: Event) -> bool:
    return life.slot.is_backing_off


def should_back_off(life: Life, event: ev.OutOfMemory) -> bool:
    return life.slot.oom_streak + 1 >= OOMS_UNTIL_BACK_OFF and life.has_healthy_peer()


def retry(life: Life, event: ev.OutOfMemory) -> Instructions:
    if event.ticket in life.stopping:  # `Stopped` follows, and decides
        return []
    return [ev.RetryIfAllowed(event.ticket)]


def count_and_retry(life: Life, event: ev.OutOfMemory) -> Instructions:
    life.slot.oom_streak += 1
    return retry(life, event)


def back_off_and_retry(life: Life, event: ev.OutOfMemory) -> Instructions:
    retry = count_and_retry(life, event)
    doublings = life.slot.oom_streak - OOMS_UNTIL_BACK_OFF
    seconds = float(min(LONGEST_BACK_OFF, 2**doublings))
    life.slot.is_backing_off = True
    life.back_off_until = life.now + seconds
    return [ev.BackOff(seconds, is_first=doublings == 0), *retry]


def end_oom_streak(life: Life, event: ev.HadMemory) -> Instructions:
    life.slot.oom_streak = 0
    return []


def end_back_off(life: Life, event: ev.BackOffOver) -> Instructions:
    life.slot.is_backing_off = False
    life.back_off_until = NEVER
    return []


# Idleness. Looking now and then costs a task nothing, as setting a deadline after each would.


def plan_idle_check(life: Life) -> None:
    life.idle_check_at = life.now + max(life.idle_timeout / IDLE_CHECKS_PER_TIMEOUT, SHORTEST_IDLE_CHECK)


def _is_in_use(life: Life) -> bool:
    """Clients count even while they are silent, since their calls could not wake it."""
    slot = life.slot
    return bool(slot.queue or slot.open_streams or slot.has_clients or slot.group)


def is_long_idle(life: Life, event: ev.IdleCheck) -> bool:
    has_had_nothing = life.idle_after == life.slot.last_assigned and not _is_in_use(life)
    return has_had_nothing and life.now >= life.idle_since + life.idle_timeout


def note_idleness(life: Life, event: ev.IdleCheck) -> Instructions:
    if _is_in_use(life):
        life.idle_after = None
    elif life.idle_after != life.slot.last_assigned:
        life.idle_after = life.slot.last_assigned
        life.idle_since = life.now
    plan_idle_check(life)
    return []


def send_to_sleep(life: Life, event: ev.IdleCheck) -> Instructions:
    life.slot.is_asleep = True
    life.idle_check_at = NEVER
    return ending.ask_to_exit(life, ev.Dismiss(EXIT_GRACE))


def was_sent_to_sleep(life: Life, event: ev.Died) -> bool:
    return life.slot.is_asleep


def release_device(life: Life) -> Instructions:
    is_last = all(slot.state in (DORMANT, OUT) for slot in life.peers(on_same_device=True))
    return [ev.ReleaseDevice()] if is_last else []


# A GPU that has no room for a worker.


def may_have_room_later(life: Life, event: ev.Died) -> bool:
    """Not if it seems to be the pool itself that asks too much: too many workers, or too large an initializer."""
    error = life.fatal_error
    if not (isinstance(error, ev.StartFailed) and error.is_gpu_full):
        return False
    is_ours = any(slot.state in (READY, ENDING) for slot in life.peers(on_same_device=True))
    may_fit = not error.in_initializer or any(slot.is_healthy() for slot in life.peers(on_same_device=False))
    return life.has_started or (may_fit and not is_ours)


def await_room(life: Life, event: ev.LaunchPostponed | ev.StartFailed) -> Instructions:
    seconds = float(min(LONGEST_WAIT_FOR_ROOM, 2**life.refusals))
    life.refusals += 1
    life.obstacle = event.summary
    life.slot.is_absent = life.slot.is_asleep = life.slot.is_backing_off = True
    life.back_off_until = life.now + seconds
    return [*release_device(life), ev.AwaitRoom(seconds, is_first=life.refusals == 1)]
