"""What a checkpoint costs: the time of a map of 50 ms tasks with one, over the time of the same map without.

Then the store alone, in batches: the bytes that a result takes, and the items a second written and resumed.
Every result is checked. The exit status is 1 if any is wrong.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from options import count, positive
from spread import Spread

from gpupool import GPUPoolExecutor
from gpupool._checkpoint.job import Initializer, Job
from gpupool._checkpoint.store import Store

# The float32 elements of each argument and each result.
SIZES = {"4 KB": 1 << 10, "1 MB": 1 << 18}
BATCH = 512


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


def time_store(path: Path, total: int, make_item: Callable[[int], object], batch: Any) -> float:
    """Seconds to store `total` results, or to read them if they are stored. Each batch has the same results."""
    start = time.perf_counter()
    with contextlib.closing(Store(path, Job({"function": task}, (), Initializer(None, ())))) as store:
        for first in range(0, total, BATCH):
            entries = store.find(map(make_item, range(first, min(first + BATCH, total))))
            if entries[0].row is None:
                store.write(entries, batch[: len(entries)])
            elif not np.array_equal(store.read(entries)[-1], batch[len(entries) - 1]):
                sys.exit("Wrong: a stored result has changed")
    return time.perf_counter() - start


def measure_store(folder: Path, total: int) -> None:
    vectors = torch.randn(BATCH, 384)
    text = "Paragraph {} of a corpus, with as many words as a short one has. ".format
    jobs = {
        "paths to labels": (lambda number: Path(f"images/{number}.jpg"), list(range(BATCH))),
        "texts to a tensor's rows": (text, vectors),
        "texts to separate tensors": (text, list(vectors)),
        "texts to separate arrays": (text, list(vectors.numpy())),
    }
    for title, (make_item, batch) in jobs.items():
        path = folder / "store"
        writing, resuming = (time_store(path, total, make_item, batch) for _ in range(2))
        print(
            f"{title}: {path.stat().st_size / total:,.0f} bytes each; "
            f"{total / writing:,.0f} a second written, {total / resuming:,.0f} resumed",
            flush=True,
        )
        path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=count, default=80, help="in one map (default: 80)")
    parser.add_argument("--items", type=count, default=1_000_000, help="for the store alone (default: a million)")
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
            ratio = Spread.of(run(items, path) / run(items, None) for path in paths)
            reading = run(items, paths[0])
            print(f"{title} in and out: {ratio.text(' times as long')}; read back in {reading:.2f} s", flush=True)
        measure_store(Path(folder), arguments.items)


if __name__ == "__main__":
    main()
