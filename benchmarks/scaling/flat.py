"""Time and memory for each task, in a map of no-ops and one ten times as long. Memory is the caller's and worker's."""

import os
import time
from collections.abc import Iterator

import psutil
from checking import WrongResultError
from jobs import echo

from gpupool import GPUPoolExecutor
from scaling.common import Row, Settings, pool

SAMPLES = 20  # of memory, in each map
MOST_SLOWDOWN = 1.1
MOST_BYTES = 4  # for each further task: half of what keeping one pointer would cost


def time_map(executor: GPUPoolExecutor, count: int, processes: list[psutil.Process]) -> tuple[float, int]:
    """Seconds for each task, and the most memory seen."""
    peak, seen, every = 0, 0, count // SAMPLES
    start = time.perf_counter()
    for seen, result in enumerate(executor.map(echo, range(1, count + 1)), 1):
        if result != seen:
            raise WrongResultError(f"task {seen} gave {result!r}")
        if seen % every == 0:
            peak = max(peak, sum(process.memory_info().rss for process in processes))
    if seen != count:
        raise WrongResultError(f"{count} tasks gave {seen} results")
    return (time.perf_counter() - start) / count, peak


def run(settings: Settings) -> Iterator[Row]:
    few, many = (200, 2000) if settings.quick else (100_000, 1_000_000)
    with pool(1, settings.device) as executor:
        processes = [psutil.Process(pid) for pid in (os.getpid(), *executor.run_all(os.getpid))]
        time_map(executor, few // 10, processes)
        first_time, first_peak = time_map(executor, few, processes)
        yield {"tasks": few, "us_per_task": first_time * 1e6, "peak_mb": first_peak / 1e6}
        seconds, peak = time_map(executor, many, processes)
    slowdown, growth = seconds / first_time, (peak - first_peak) / (many - few)
    yield {
        "tasks": many,
        "us_per_task": seconds * 1e6,
        "peak_mb": peak / 1e6,
        "slowdown": slowdown,
        "bytes_per_further_task": growth,
        "target": f"at most {MOST_SLOWDOWN}x and {MOST_BYTES} bytes",
        "met": settings.verdict(slowdown <= MOST_SLOWDOWN and growth <= MOST_BYTES),
    }
