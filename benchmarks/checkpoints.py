"""What a checkpoint costs: the time of a map of 50 ms tasks with one, over the time of the same map without.

Every result is checked. The exit status is 1 if any is wrong.
"""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from options import count, positive

from gpupool import GPUPoolExecutor

# The float32 elements of each argument and each result.
SIZES = {"4 KB": 1 << 10, "1 MB": 1 << 18}


def task(seconds: float, x: torch.Tensor) -> torch.Tensor:
    time.sleep(seconds)  # as a worker waits for its kernels, leaving the cores to the caller
    return x + 1


def time_map(ex: GPUPoolExecutor, seconds: float, items: list[torch.Tensor], checkpoint: Path | None) -> float:
    start = time.perf_counter()
    ends = [result[-1].item() for result in ex.map(partial(task, seconds), items, checkpoint=checkpoint)]
    elapsed = time.perf_counter() - start
    if ends != list(range(1, len(items) + 1)):
        sys.exit("Wrong: the map's results are not its items plus one")
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=count, default=80, help="in one map (default: 80)")
    parser.add_argument("--workers", type=count, default=2, help="(default: 2)")
    parser.add_argument("--repeats", type=count, default=3, help="(default: 3)")
    parser.add_argument("--seconds", type=positive, default=0.05, help="the length of one task (default: 0.05)")
    parser.add_argument("--folder", type=Path, default=".", help="on the disk to measure (default: here)")
    arguments = parser.parse_args()
    with GPUPoolExecutor(arguments.workers) as ex, tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        run = partial(time_map, ex, arguments.seconds)
        for title, size in SIZES.items():
            items = [torch.full((size,), float(i)) for i in range(arguments.tasks)]
            run(items[: 4 * arguments.workers], Path(folder) / f"warm-{size}")
            paths = [Path(folder) / f"run-{size}-{repeat}" for repeat in range(arguments.repeats)]
            # In pairs, so that a busy moment of the machine's falls on both sides of a ratio.
            ratios = [run(items, path) / run(items, None) for path in paths]
            print(
                f"{title} in and out: {statistics.median(ratios):.3f} times as long "
                f"({min(ratios):.3f} to {max(ratios):.3f}); read back in {run(items, paths[0]):.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
