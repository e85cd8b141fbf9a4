"""Timing one contender on one job, and checking what it returns."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from jobs import Job

Run = Callable[[int], Iterable[Any]]  # runs that many tasks, going round the inputs; results in order

REPEATS = 3
WARM_TASKS = 48  # enough for a pool to have grown and locked all the memory that it will reuse
FEWEST_TASKS = 12  # with fewer, filling and draining a pipeline would be much of the time


class WrongResultError(Exception):
    pass


def outline(result: Any) -> Any:
    """A few values from all over a result: cheap to take, and keeping none of its memory."""
    if not isinstance(result, torch.Tensor):
        return result
    return result.reshape(-1)[:: result.numel() // 16 | 1].clone()


def matches(result: Any, right: Any, tolerance: float) -> bool:
    if not isinstance(right, torch.Tensor):
        return type(result) is type(right) and result == right
    if not isinstance(result, torch.Tensor) or (result.shape, result.dtype) != (right.shape, right.dtype):
        return False
    result = result.cpu()
    if torch.equal(result, right):
        return True
    return bool((result.float() - right.float()).abs().max() <= tolerance * right.float().abs().max())


def check(job: Job, results: Iterable[tuple[int, Any]], answers: list[Any]) -> None:
    for index, result in results:
        if not matches(result, answers[index % len(answers)], job.tolerance):
            raise WrongResultError(f"task {index} gave a wrong result")


def time_pass(job: Job, run: Run, count: int, outlines: list[Any]) -> float:
    """Seconds for `count` tasks. Results are dropped as they come; their outlines are checked afterwards."""
    every = 101 if job.tiny else 1
    seen, index = [], -1
    start = time.perf_counter()
    for index, result in enumerate(run(count)):
        if index % every == 0:
            seen.append((index, outline(result)))
    elapsed = time.perf_counter() - start
    if index + 1 != count:
        raise WrongResultError(f"{count} tasks gave {index + 1} results")
    check(job, seen, outlines)
    return elapsed


def measure(job: Job, run: Run, answers: list[Any], seconds: float, fewest: int) -> list[float]:
    """Tasks per second in each of a few passes of about `seconds`. A slow contender gets fewer passes."""
    outlines = [outline(answer) for answer in answers]
    time_pass(job, run, 1, outlines)

    count, done, spent = 4, 0, 0.0
    while True:
        elapsed = time_pass(job, run, count, outlines)
        rate, done, spent = count / elapsed, done + count, spent + elapsed
        if spent >= 3 * seconds or (done >= WARM_TASKS and elapsed >= seconds / 4):
            break
        count = max(4, min(8 * count, round(rate * seconds / 2)))

    rates, spent = [], 0.0
    while len(rates) < REPEATS and spent < 3 * REPEATS * seconds:
        count = max(fewest, round(rate * seconds))
        elapsed = time_pass(job, run, count, outlines)
        rate, spent = count / elapsed, spent + elapsed
        rates.append(rate)

    # Last, so that it sees reused memory as the timed passes did.
    check(job, enumerate(run(len(answers))), answers)
    return rates
