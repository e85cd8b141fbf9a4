"""Scaling: CPU workers whose tasks only wait, as a GPU's do. `share` is the rate over that many times one worker's."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from jobs import random_floats
from timing import Effort, median_rate

from scaling.common import Row, Settings, mapping, pool, stand_in, stand_in_answers

MEGABYTE = (2**18,)
VARIETY = 61  # so that the arguments come from memory, not from a core's cache
TARGET = 0.95


class Case(NamedTuple):
    title: str
    wait: float
    returns_megabyte: bool
    target_workers: int
    passes: int
    fewest: int  # tasks for each worker: the last ones leave workers idle, so they must be a small part


CASES = (
    Case("2 ms, 1 MB in, 64 bytes out", 0.002, False, 8, 3, 12),
    Case("2 ms, 1 MB each way", 0.002, True, 8, 3, 12),
    Case("20 ms, 1 MB each way", 0.02, True, 64, 1, 50),
)


def run(settings: Settings) -> Iterator[Row]:
    inputs = [random_floats(MEGABYTE, "cpu") for _ in range(5 if settings.quick else VARIETY)]
    alone: dict[Case, float] = {}
    for workers in sorted({1, *settings.workers}):
        with pool(workers, "cpu") as executor:
            for case in CASES:
                result = (MEGABYTE, torch.float32) if case.returns_megabyte else None
                task = functools.partial(stand_in, case.wait, result)
                fewest = workers * max(1, round(case.fewest * settings.stretch))
                effort = Effort(0.2 * settings.stretch, fewest, case.passes, workers=workers)
                rate = median_rate(mapping(executor, task, inputs, stand_in_answers(result, inputs)).measure(effort))
                share = rate / (workers * alone.setdefault(case, rate))
                row = {"tasks": case.title, "workers": workers, "tasks_per_s": rate, "share": share}
                if workers == case.target_workers:
                    row |= {"target": TARGET, "met": settings.verdict(share >= TARGET)}
                yield row
