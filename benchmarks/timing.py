"""Timing one contender on one job. Every result is checked by its outline, and some in full."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from checking import check, outline

Run = Callable[[int], Iterable[object]]  # runs that many tasks, going round the inputs; results in order

WARM_TASKS = 48  # enough for a pool to have grown and locked all the memory that it will reuse
FIRST_WARM_PASS = 12  # tasks for each worker

# What a contender in a hurry may spend, in seconds.
LONGEST_WARMING = 0.4
LONGEST_PASS = 0.8
LONGEST_GIANT_TASK = 4.0  # past this, the first task is the only one
LONGEST_KEEPING = 6.0


@dataclass(frozen=True)
class Effort:
    seconds: float  # of one pass
    fewest: int  # tasks in one pass
    passes: int = 3
    hurried: bool = False  # whether a slow contender gets fewer tasks and passes than that
    workers: int = 1  # a pass has the same number of tasks for each


@dataclass(frozen=True)
class Pass:
    tasks: int
    seconds: float
    cpu_seconds: float  # of all this process's threads

    @property
    def rate(self) -> float:
        return self.tasks / self.seconds


def median_rate(passes: list[Pass]) -> float:
    return statistics.median(one.rate for one in passes)


class Trial:
    def __init__(self, run: Run, answers: list[object], tolerance: float = 0.0) -> None:
        self.run, self.answers, self.tolerance = run, answers, tolerance
        self.outlines = [outline(answer) for answer in answers]

    def measure(self, effort: Effort, giant: bool = False) -> list[Pass]:
        """A few passes in which results are dropped as they come."""
        first = self._time(1, whole=True)
        if giant and effort.hurried and first.seconds > LONGEST_GIANT_TASK:
            return [first]
        rate = first.rate if giant and effort.hurried else self._warm(effort, first.rate)
        passes: list[Pass] = []
        while len(passes) < effort.passes:
            fewest = min(effort.fewest, max(2, round(rate * LONGEST_PASS))) if effort.hurried else effort.fewest
            count = max(fewest, round(rate * effort.seconds))
            passes.append(self._time(count + -count % effort.workers))
            rate = passes[-1].rate
            if effort.hurried and sum(one.seconds for one in passes) > effort.passes * effort.seconds:
                break
        # Last, so that it sees reused memory as the timed passes did.
        count = min(len(self.answers), int(rate * effort.seconds)) if effort.hurried else len(self.answers)
        if count:
            check(self.run(count), count, self.answers, self.tolerance)
        return passes

    def measure_keeping(self, count: int, effort: Effort, forget: Callable[[], None]) -> list[Pass]:
        """Passes that each end with all their results alive. `forget` gives up whatever memory could be reused."""
        passes = []
        for _ in range(effort.passes):
            forget()
            self._time(1)
            if effort.hurried and count > (rate := self._time(2).rate) * LONGEST_KEEPING:
                count = min(count, max(3, round(rate * LONGEST_PASS)))
            passes.append(self._time(count, whole=True))
        return passes

    def _warm(self, effort: Effort, rate: float) -> float:
        count = min(effort.fewest, FIRST_WARM_PASS * effort.workers)
        if effort.hurried:
            count = max(1, min(count, int(rate * LONGEST_WARMING)))
        done, spent = 0, 0.0
        while True:
            last = self._time(count)
            done, spent = done + count, spent + last.seconds
            if spent >= 2 * effort.seconds or (done >= WARM_TASKS and last.seconds >= effort.seconds / 4):
                return last.rate
            count = max(count, min(8 * count, round(last.rate * effort.seconds / 2)))

    def _time(self, count: int, whole: bool = False) -> Pass:
        """With `whole`, the results are kept until the clock has stopped, and the last few are checked in full."""
        start, cpu = time.perf_counter(), time.process_time()
        seen = list(self.run(count)) if whole else list(map(outline, self.run(count)))
        timed = Pass(count, time.perf_counter() - start, time.process_time() - cpu)
        check(map(outline, seen) if whole else seen, count, self.outlines, self.tolerance)
        if whole:
            last_round = seen[(count - 1) // len(self.answers) * len(self.answers) :]
            check(last_round, len(last_round), self.answers, self.tolerance)
        return timed
