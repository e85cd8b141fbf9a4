"""Each worker's history, on the `gpupool` logger."""

import logging
import os
import threading

import pytest

from gpupool import TaskInterruptedError, WorkerCrashedError
from tests.support.gates import PATIENCE, eventually


class Lines(logging.Handler):
    """Keeps each message, once `may_emit` is set."""

    def __init__(self):
        super().__init__()
        self.lines = []
        self.entered, self.may_emit = threading.Event(), threading.Event()
        self.may_emit.set()

    def emit(self, record):
        self.entered.set()
        self.may_emit.wait()
        self.lines.append(record.getMessage())

    def mentioning(self, *words):
        return [line for line in self.lines if all(word in line for word in words)]


@pytest.fixture
def log():
    logger, handler = logging.getLogger("gpupool"), Lines()
    logger.addHandler(handler)
    yield handler
    handler.may_emit.set()
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


def turn_on():
    logging.getLogger("gpupool").setLevel(logging.DEBUG)


def crash(pool):
    assert isinstance(pool.submit(os._exit, 3).exception(PATIENCE), WorkerCrashedError)


def test_events_are_logged_once_as_they_happen_and_ordinary_tasks_are_not(new_pool, log):
    turn_on()
    pool = new_pool(task_timeout=PATIENCE)
    assert list(pool.map(abs, range(100))) == list(range(100))
    crash(pool)
    assert pool.submit(abs, -1).result() == 1
    pool.shutdown()
    (death,) = log.mentioning("worker 0 on cpu", "Died", "exited with code 3")
    assert "fault=CRASHED" in death and "-> starting" in death
    assert len(log.mentioning("Ready(pid=")) == 2 and len(log.mentioning("Dismiss")) == 1
    assert len(log.lines) < 12


def test_stats_logs_what_happened_before_logging_was_turned_on(new_pool, log, gates):
    pool, first, second = new_pool(), gates(), gates()
    interrupted = pool.submit(first.hold)
    first.wait_for()
    pool.interrupt()
    assert isinstance(interrupted.exception(), TaskInterruptedError)
    crash(pool)
    pool.submit(second.hold)
    (pid,) = second.wait_for()
    pool.stats()
    assert not log.lines and logging.getLogger("gpupool").level == logging.NOTSET
    turn_on()
    pool.stats()
    (report,) = log.mentioning("worker 0 on cpu is running", "hold", f"pid {pid}", "unfinished tasks 1")
    assert report.index("Interrupt(") < report.index("exited with code 3") < report.index(f"Ready(pid={pid})")


def test_the_history_can_be_had_while_the_supervisor_is_stuck(new_pool, log):
    pool, entered, release = new_pool(), threading.Event(), threading.Event()
    crash(pool)
    pool._pool.supervisor.mailbox.post(lambda: (entered.set(), release.wait()))
    try:
        assert entered.wait(PATIENCE)
        turn_on()
        pool.stats()
        assert log.mentioning("recent history", "exited with code 3")
    finally:
        release.set()


def test_a_handler_that_blocks_holds_up_no_task_and_loses_no_line(new_pool, log):
    log.may_emit.clear()
    turn_on()
    pool = new_pool()
    assert log.entered.wait(PATIENCE)
    crash(pool)
    assert pool.submit(abs, -1).result(PATIENCE) == 1
    assert not log.lines
    log.may_emit.set()
    eventually(lambda: len(log.mentioning("Ready(")) == 2, "the lines that waited")
