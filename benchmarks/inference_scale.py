"""What a long `map_batches` costs its caller: time for each item, memory, and resuming. Its stages do next to nothing.

    python benchmarks/inference_scale.py [--items 1000000]

Every result is checked. Memory is that of this process and all its workers, with shared pages counted once.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from options import count

from gpupool import GPUPoolExecutor


def names(total: int) -> Iterator[str]:
    return (f"/photographs/{number}" for number in range(total))


def load(name: str | Path, nbytes: int = 8) -> np.ndarray:
    return np.full(nbytes // 4, int(str(name).rpartition("/")[2]), np.int32)


def label(batch: Any) -> Any:
    return batch[:, -1]


def memory() -> float:
    me = psutil.Process()
    return sum(process.memory_full_info().pss for process in [me, *me.children(recursive=True)]) / 2**20


def read(results: Iterable[Any], start: int = 0) -> int:
    """Returns how many there were."""
    count = 0
    for count, result in enumerate(results, 1):
        if int(result) != start + count - 1:
            raise SystemExit(f"item {start + count - 1} gave {result}")
    return count


def callers_cost(ex: GPUPoolExecutor, total: int) -> None:
    for nbytes, batch_size, kind in [(8, 64, str), (8, 128, str), (150_528, 128, str), (150_528, 128, Path)]:
        items = list(map(kind, names(total)))
        results = ex.map_batches(label, items, batch_size=batch_size, preprocess=lambda name, n=nbytes: load(name, n))
        kept = list(itertools.islice(results, total // 10))
        began = time.process_time()
        kept += results
        microseconds = (time.process_time() - began) / (total - total // 10) * 1e6
        assert read(kept) == total
        print(f"caller, {kind.__name__} to {nbytes:,} bytes, batches of {batch_size}: {microseconds:.1f} us an item")


def flat_memory(ex: GPUPoolExecutor, total: int, checkpoint: Path) -> None:
    results = ex.map_batches(label, names(total), batch_size=512, preprocess=load, checkpoint=checkpoint)
    done = read(itertools.islice(results, total // 10))
    early = memory()
    time.sleep(2)
    paused = memory()
    done += read(itertools.islice(results, total - done - 1), done)
    print(f"memory: {early:.0f} MiB after a tenth, {paused:.0f} behind a paused reader, {memory():.0f} at the end")
    assert read(results, done) == 1
    began = time.perf_counter()
    assert read(ex.map_batches(label, names(total), batch_size=512, preprocess=load, checkpoint=checkpoint)) == total
    print(f"resuming {total:,} items: {time.perf_counter() - began:.1f} s, and then {memory():.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=count, default=1_000_000)
    total = max(100, parser.parse_args().items)
    with GPUPoolExecutor(1) as ex, tempfile.TemporaryDirectory() as folder:
        flat_memory(ex, total, Path(folder, "job.db"))
        callers_cost(ex, total // 20)


if __name__ == "__main__":
    main()
