"""Ordering events between processes without sleeping for a guessed time."""

import contextlib
import os
import threading
import time
from pathlib import Path

from tests.support.forms import SLOWNESS

PATIENCE = 60 * SLOWNESS


def eventually(condition, what="the condition", patience=PATIENCE):
    """Return the first true value of `condition()`, or fail."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value


class Gate:
    """A place where tasks stop until the test lets them through. It pickles."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)

    def arrive(self):
        (self.folder / f"at-{os.getpid()}-{time.perf_counter_ns()}").touch()

    def hold(self, value=None):
        """In a task: say that we are here, and wait for `open`."""
        self.arrive()
        try:
            eventually((self.folder / "open").exists, "the gate to open")
        except AssertionError:
            (self.folder / "gave-up").touch()
            raise
        return value

    def was_given_up_on(self):
        """Whether a task has left `hold` because its patience ran out."""
        return (self.folder / "gave-up").exists()

    def meet(self, count):
        """In a task: wait until `count` tasks are here."""
        self.arrive()
        self.wait_for(count)
        return os.getpid()

    def arrivals(self):
        """The process id of each arrival so far, oldest first."""
        marks = (path.name.split("-") for path in self.folder.glob("at-*"))
        return [int(pid) for _, pid, _ in sorted(marks, key=lambda mark: int(mark[2]))]

    def wait_for(self, count=1):
        eventually(lambda: len(self.arrivals()) >= count, f"{count} arrivals")
        return self.arrivals()

    def open(self):
        (self.folder / "open").touch()


def wait_until_sent(executor, future):
    """Until its task has been written to a worker."""
    eventually(lambda: future.task.sent_to, "the task to be sent")
    executor.stats()  # it has been written by then


@contextlib.contextmanager
def unread_until_asked(executor):
    """Nothing that workers write is read until the supervisor has answered the next call made of it in this block."""
    mailbox = executor._pool.supervisor.mailbox
    is_held, is_over = threading.Event(), threading.Event()

    def hold():
        is_held.set()
        eventually(lambda: mailbox or is_over.is_set(), "a call for the supervisor")
        mailbox.run_posted()

    mailbox.post(hold)
    is_held.wait()
    try:
        yield
    finally:
        is_over.set()
