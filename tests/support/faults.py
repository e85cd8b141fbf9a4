"""Ways for a task to go wrong, and for a test to see what became of a process."""

import contextlib
import ctypes
import os
import signal

import psutil

from tests.support import leaks
from tests.support.forms import WINDOWS
from tests.support.gates import eventually

# Windows has no signals to kill with: the number becomes the exit code.
KILL = 9 if WINDOWS else signal.SIGKILL
# The exit code that follows, and how a message names it and a segmentation fault.
KILLED, KILLED_WORDS, SEGFAULT_WORDS = (9, "code 9", "access violation") if WINDOWS else (-KILL, "SIGKILL", "SIGSEGV")


def die(number=KILL):
    os.kill(os.getpid(), number)


def segfault():
    """Not through a call, whose fault ctypes would catch on Windows."""
    return ctypes.c_char.from_address(1).value


def stuck_in_c(gate):
    """Deadlock while holding the GIL, where no signal handler of Python's can run."""
    if WINDOWS:
        gate.arrive()
        ctypes.PyDLL("kernel32").Sleep(-1)
    lock, mutex = ctypes.PyDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(128)
    lock(mutex)
    gate.arrive()
    lock(mutex)


def stubborn(gate):
    """Wait for `gate`, swallowing every attempt to interrupt."""
    while True:
        with contextlib.suppress(BaseException):
            return gate.hold()


def fail_at_first(gate, times, failure):
    """Call `failure` on the first `times` attempts, which `gate` counts. Then return the count."""
    gate.arrive()
    if (attempt := len(gate.arrivals())) <= times:
        failure()
    return attempt


class OnPickle:
    """Calls `action` in the process that pickles it."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


class OnUnpickle:
    """Calls `action` in the process that unpickles it."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        return self.action, ()


def freeze(pid):
    if WINDOWS:
        return psutil.Process(pid).suspend()
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED, f"process {pid} to stop")


def thaw(pid):
    psutil.Process(pid).resume()


def wait_until_gone(*pids):
    eventually(lambda: not any(map(leaks.is_alive, pids)), f"processes {pids} to end", patience=20)


def warned(caught):
    return any(warning.category is RuntimeWarning for warning in caught)
