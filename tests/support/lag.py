"""A supervisor that falls behind its workers, as it does on a busy machine."""

import contextlib
import threading

from tests.support.gates import eventually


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
