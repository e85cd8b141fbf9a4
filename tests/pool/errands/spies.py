"""Values, streams and handlers that note which of the caller's threads runs their code, or that stop there."""

import io
import logging
import threading
import warnings

from tests.support.gates import PATIENCE

# The kind of code, and the name of the thread. Workers add to their own copies, which nobody reads.
seen = set()


def note(kind):
    seen.add((kind, threading.current_thread().name))


class Item:
    """It goes to a worker."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        note("__reduce__")
        return Item, (self.number,)

    def __repr__(self):
        note("__repr__")
        return f"Item({self.number})"

    def __del__(self):
        note("item's __del__")


class Result:
    """It comes back from one."""

    def __init__(self, number):
        self.number = number

    def __setstate__(self, state):
        note("__setstate__")
        vars(self).update(state)

    def __del__(self):
        note("result's __del__")


class Failure(Exception):
    """An error that has been through `rebuilt`."""

    def __reduce__(self):
        return rebuilt, ()

    def __str__(self):
        note("__str__")
        return "as planned"


def rebuilt():
    note("exception")
    return Failure()


class Caution(UserWarning):
    def __init__(self, text):
        note("category")
        super().__init__(text)


def noisy(item):
    """Print, warn and log. Then fail if the item's number is negative."""
    print("printed")
    warnings.warn("warned", Caution, stacklevel=1)
    logging.getLogger("spied").warning("logged")
    if item.number < 0:
        raise Failure
    return Result(item.number)


def quiet(item):
    return Result(item.number) if item.number % 2 == 0 else item.number


class Stream(io.StringIO):
    def __init__(self, kind):
        super().__init__()
        self._kind = kind

    def write(self, text):
        note(self._kind)
        return super().write(text)


class Handler(logging.Handler):
    def emit(self, record):
        note("emit")


class Block:
    """Stops the caller's threads that call it, until `open`."""

    def __init__(self):
        self.reached = threading.Event()
        self._opened = threading.Event()
        self.open = self._opened.set

    def __call__(self):
        self.reached.set()
        assert self._opened.wait(2 * PATIENCE)

    def wait_until_reached(self):
        assert self.reached.wait(PATIENCE)


# The test's own, in the caller.
block = None


def blocked(value):
    block()
    return value


class SlowToUnpickle:
    """It arrives as `value`."""

    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return blocked, (self.value,)


class SlowToPickle:
    def __reduce__(self):
        block()
        return int, (-7,)


class BlockedStream(io.StringIO):
    def write(self, text):
        block()
        return super().write(text)
