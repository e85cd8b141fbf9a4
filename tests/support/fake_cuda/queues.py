"""Streams as queues of work, which runs when the host waits for it, when the seed says so, or once the host is quiet.

Two pieces of work race if one writes bytes that the other uses, and nothing orders them. That is seen as the second is
queued, whichever order they then take.
"""

import collections
import random
import signal
import threading
import time
from typing import NamedTuple

_SECONDS_BETWEEN_LOOKS = 0.001


class Fault(Exception):
    """Raised by a kernel, and then by every later call."""


class Access(NamedTuple):
    start: int
    end: int
    writes: bool

    def conflicts_with(self, other):
        return (self.writes or other.writes) and max(self.start, other.start) < min(self.end, other.end)


class Stream:
    def __init__(self, handle, is_blocking=False):
        self.handle = handle
        # Whether it and the default stream wait for each other.
        self.is_blocking = is_blocking
        self.queue = collections.deque()
        self.last = None


class Work:
    """A kernel or a copy, or with no `run`, a mere place in its stream."""

    def __init__(self, name, stream, run, accesses, after, may_start):
        self.name, self.stream, self.run, self.accesses = name, stream, run, accesses
        self.after, self.may_start = after, may_start
        self.number = stream.last.number + 1 if stream.last else 1
        # For each stream, the number of its last work that must have ended when this has.
        self.clock = {stream: self.number}
        for earlier in after:
            _advance(self.clock, earlier.clock)
        self.ended_at = None

    def is_within(self, clock):
        return clock.get(self.stream, 0) >= self.number

    def is_ready(self):
        return all(earlier.ended_at for earlier in self.after) and self.may_start()


def _advance(clock, other):
    for stream, number in other.items():
        clock[stream] = max(number, clock.get(stream, 0))


class Queues:
    """All the work of one context."""

    def __init__(self, seed, on_race):
        self.lock = threading.RLock()
        self.on_race = on_race
        self.default = Stream(0)
        self.streams = {0: self.default}
        self.fault = None
        # What all work that is added from now on comes after.
        self._barriers = []
        # The clock of what the host knows to have ended, and the work with accesses that lies beyond it.
        self._seen = {}
        self._unseen = []
        self._last_call = 0.0
        self._has_work = threading.Event()
        self.reseed(seed)
        threading.Thread(target=self._work_unasked, name="fake-cuda", daemon=True).start()

    def reseed(self, seed):
        self._random = random.Random(seed)
        self._choose_pace()

    def _choose_pace(self):
        # The chance of running work that nobody waits for, and how long the host must be quiet before it all runs.
        self._haste = self._random.choice([0, 0, 0, 0.2, 0.7])
        self._quiet_seconds = self._random.choice([0.002, 0.005, 0.01])

    def check(self):
        self._last_call = time.perf_counter()
        if self.fault:
            raise Fault(self.fault)

    def add(self, name, stream, run=None, accesses=(), after=(), may_start=lambda: True):
        with self.lock:
            self.check()
            work = Work(name, stream, run, accesses, [*after, *self._barriers, *self.all_before(stream)], may_start)
            for other in self.unseen_using(accesses):
                if not other.is_within(work.clock):
                    self.on_race(f"nothing orders {name} after {other.name}, and they use the same bytes")
            if accesses:
                self._unseen.append(work)
            stream.last = work
            stream.queue.append(work)
            self._has_work.set()
            self._hurry()
            return work

    def all_before(self, stream):
        """What work on `stream` would come after."""
        if stream is self.default:
            streams = [stream, *[other for other in self.streams.values() if other.is_blocking]]
        else:
            streams = [stream, self.default] if stream.is_blocking else [stream]
        return [one.last for one in streams if one.last]

    def order_all_after(self, works):
        with self.lock:
            self._barriers = [
                *works,
                *[old for old in self._barriers if not any(old.is_within(new.clock) for new in works)],
            ]

    def everything(self):
        return [stream.last for stream in self.streams.values() if stream.last]

    def unseen_using(self, accesses):
        """The work that conflicts with these, and that for all the host knows has yet to end."""
        return [
            work
            for work in (self._unseen if accesses else ())
            if any(one.conflicts_with(other) for other in work.accesses for one in accesses)
        ]

    def see(self, works):
        """The host may now know that these have ended."""
        for work in works:
            _advance(self._seen, work.clock)
        self._unseen = [work for work in self._unseen if not work.is_within(self._seen)]

    def query(self, works):
        with self.lock:
            if not all(work.ended_at for work in works) and self._random.random() < 0.2:  # or polling would never end
                self._run_one(self._ready())
            self.check()
            if have_ended := all(work.ended_at for work in works):
                self.see(works)
            return have_ended

    def wait(self, works):
        """As in a call of the real driver, a signal's handler takes effect only at the end."""
        interrupt = None
        while not self._work_towards(works):
            try:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            except BaseException as error:
                interrupt = error
        if interrupt:
            raise interrupt

    def _work_towards(self, works):
        """Returns whether they have ended. If not, a kernel hangs."""
        with self.lock:
            while not (self.fault or all(work.ended_at for work in works)):
                self._hurry()
                needed = [one for one in self._ready() if any(one.is_within(work.clock) for work in works)]
                if not self._run_one(needed) and not self.fault and not all(work.ended_at for work in works):
                    return False
            self.check()
            self.see(works)
            if self._random.random() < 0.1:
                self._choose_pace()
            return True

    def _ready(self):
        heads = [stream.queue[0] for stream in self.streams.values() if stream.queue]
        return [] if self.fault else [work for work in heads if work.is_ready()]

    def _hurry(self):
        while self._random.random() < self._haste and self._run_one(self._ready()):
            pass

    def _run_one(self, ready):
        if not ready:
            return False
        work = self._random.choice(ready)
        try:
            if work.run:
                work.run()
        except Exception as error:
            self.fault = str(error) if isinstance(error, Fault) else f"{work.name} failed: {error!r}"
            return False
        work.stream.queue.popleft()
        work.ended_at, work.after, work.run = time.perf_counter(), (), None
        return True

    def _work_unasked(self):
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        while self._has_work.wait():
            with self.lock:
                has_run = time.perf_counter() - self._last_call > self._quiet_seconds and self._run_one(self._ready())
                if self.fault or all(work.ended_at for work in self.everything()):
                    self._has_work.clear()
            if not has_run:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
