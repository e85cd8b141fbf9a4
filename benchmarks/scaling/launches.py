"""Processes against threads: a job bound by kernel launches, on one GPU. Each thread has a stream of its own."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from contenders import by_hand
from jobs import random_floats
from timing import Effort, median_rate

from scaling.common import Row, Settings, mapping, pool

SIDE_BY_SIDE = 4


def count_up(launches: int, x: torch.Tensor) -> torch.Tensor:
    for _ in range(launches):
        x = x + 1
    return x


def take_a_stream(device: str) -> None:
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())


def run(settings: Settings) -> Iterator[Row]:
    launches = 20 if settings.quick else 1000
    task = functools.partial(count_up, launches)
    inputs = [random_floats((1024,), "cpu") for _ in range(13)]
    answers = list(map(task, inputs))
    threaded: dict[int, float] = {}
    for kind in ("threads", "workers"):
        for count in (1, SIDE_BY_SIDE):
            if kind == "threads":
                executor = ThreadPoolExecutor(count, initializer=take_a_stream, initargs=(settings.device,))
                function = functools.partial(by_hand, task, settings.device)
            else:
                executor, function = pool(count, settings.device), task
            with executor as entered:
                effort = Effort(0.2 * settings.stretch, 3 * count, workers=count)
                rate = median_rate(mapping(entered, function, inputs, answers).measure(effort))
            yield {
                "on": kind,
                "count": count,
                "launches_per_task": launches,
                "launches_per_s": rate * launches,
                "over_as_many_threads": rate / threaded.setdefault(count, rate),
            }
