"""The rules for ending a worker: asking it to exit, and killing it."""

from gpupool._scheduler import events as ev
from gpupool._scheduler.lifecycle.life import EXIT_GRACE, EXPENDABLE_PATIENCE, NEVER, OVERDUE_GRACE, Instructions, Life


def runs_expendable(life: Life, event: ev.ShutdownCheck) -> bool:
    return event.activity.is_expendable


def plan_shutdown_check(life: Life, event: ev.ShutdownWaits) -> Instructions:
    life.shutdown_check_at = min(life.shutdown_check_at, life.now + EXPENDABLE_PATIENCE)
    return []


def stop_expendable(life: Life, event: ev.ShutdownCheck) -> Instructions:
    life.shutdown_check_at = NEVER
    return [ev.InterruptCall(event.activity.ticket, OVERDUE_GRACE)]


def let_it_run(life: Life, event: ev.ShutdownCheck) -> Instructions:
    life.shutdown_check_at = NEVER
    return []


def ask_to_exit(life: Life, event: ev.Dismiss) -> Instructions:
    life.exit_within(event.grace)
    return [ev.AskToExit()]


def terminate(life: Life, event: ev.Terminate) -> Instructions:
    life.is_terminated = True
    life.exit_within(EXIT_GRACE)
    return [ev.Kill() if event.kill else ev.SendSigterm()]


def kill(life: Life, event: ev.Disconnected) -> Instructions:
    return [ev.Kill()]


def kill_for_error(life: Life, event: ev.ContextLost) -> Instructions:
    life.fatal_error = event
    return [ev.Kill()]


def kill_for_delay(life: Life, event: ev.GraceOver) -> Instructions:
    life.exit_by = NEVER
    for stopping in life.stopping.values():
        stopping.kill_at = NEVER
    return [ev.Kill()]
