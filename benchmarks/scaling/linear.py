"""Scaling: CPU workers whose tasks only wait, as a GPU's do. `share` is the rate over that many times one worker's.

Each run has new pools, and a share is taken within a run. A figure is the median of the runs, with their range.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from jobs import random_floats
from spread import Spread
from timing import Effort, median_rate

from scaling.common import Row, Settings, mapping, pool, stand_in, stand_in_answers

MEGABYTE = (2**18,)
VARIETY = 61  # so that the arguments come from memory, not from a core's cache


class Case(NamedTuple):
    title: str
    wait: float
    returns_megabyte: bool
    target_workers: int
    target: float
    fewest: int  # tasks for each worker: the last ones leave workers idle, so they must be a small part


CASES = {
    "2ms-in": Case("2 ms, 1 MB in, 64 bytes out", 0.002, False, 8, 0.95, 12),
    "2ms": Case("2 ms, 1 MB each way", 0.002, True, 8, 0.95, 12),
    "20ms": Case("20 ms, 1 MB each way", 0.02, True, 64, 0.97, 50),
}


def run_once(settings: Settings, inputs: list[torch.Tensor]) -> dict[tuple[Case, int], float]:
    """The rate for each case and number of workers."""
    rates = {}
    for workers in sorted({1, *settings.workers}):
        with pool(workers, "cpu") as executor:
            for case in (case for name, case in CASES.items() if name in settings.cases):
                result = (MEGABYTE, torch.float32) if case.returns_megabyte else None
                task = functools.partial(stand_in, case.wait, result)
                fewest = workers * max(1, round(case.fewest * settings.stretch))
                effort = Effort(0.2 * settings.stretch, fewest, passes=1, workers=workers)
                trial = mapping(executor, task, inputs, stand_in_answers(result, inputs))
                rates[case, workers] = median_rate(trial.measure(effort))
    return rates


def run(settings: Settings) -> Iterator[Row]:
    inputs = [random_floats(MEGABYTE, "cpu") for _ in range(5 if settings.quick else VARIETY)]
    runs = [run_once(settings, inputs) for _ in range(settings.runs)]
    for case, workers in sorted(runs[0]):
        rate = Spread.of(rates[case, workers] for rates in runs)
        share = Spread.of(rates[case, workers] / (workers * rates[case, 1]) for rates in runs)
        row = {"tasks": case.title, "workers": workers, "tasks_per_s": rate, "share": share}
        if workers == case.target_workers:
            row |= {"target": f"{case.target:.0%}", "met": settings.verdict(share.median >= case.target)}
        yield row
