"""Kill workers all through a long map, and check that nothing is lost, wrong or leaked.

    python benchmarks/chaos.py [--tasks 100000] [--kills 1000] [--batches]

With --batches it is a `map_batches`. Kills then hit GPU workers and CPU workers in turn, some items are corrupt, and
some crash their decoder. Exactly those items must fail.

Runs on the GPUs where there are any, and exits with status 1 if a check fails. Needs psutil.
"""

import argparse
import contextlib
import ctypes
import gc
import os
import random
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from gpupool import GPUPoolExecutor, WorkerCrashedError

# Elements per tensor: one size rides in the message, the others go through shared memory.
SIZES = (256, 32_768, 262_144)
IN_FLIGHT = 32
BATCH_SIZE = 4
# An item that crashes its decoder uses up every try, so this cannot be as many as the kills.
RETRIES_FOR_BATCHES = 3
MIB = 2**20
# Memory comes in blocks, so a flat line still has steps.
ALLOWED_GROWTH = 64 * MIB


@dataclass
class Tally:
    right: int = 0
    wrong: int = 0
    bad_items: int = 0
    killed: set[psutil.Process] = field(default_factory=set)
    memory: list[int] = field(default_factory=list)

    def growth(self) -> int:
        """How far the second half of the run peaks above the first."""
        half = len(self.memory) // 2
        return max(self.memory[half:]) - max(self.memory[:half])


def make_input(number: int, seed: int) -> torch.Tensor:
    size = random.Random(f"{seed} {number}").choice(SIZES)
    return torch.arange(number, number + size, dtype=torch.int32)


def work(x: torch.Tensor) -> tuple[list[int], torch.Tensor]:
    """A result is the processes that made it, and its value."""
    return [os.getpid()], x.mul_(3)


def fault_of(number: int) -> type[Exception] | None:
    """How this item of a `map_batches` must fail."""
    if number % 1000 == 500:
        return WorkerCrashedError
    return ValueError if number % 97 == 13 else None


def decode(number: int, seed: int) -> torch.Tensor:
    if fault_of(number) is WorkerCrashedError:
        ctypes.string_at(1)
    if fault_of(number) is ValueError:
        raise ValueError(f"item {number} is corrupt")
    return make_input(number, seed)


def work_on_batch(batch: torch.Tensor) -> tuple[list[int], torch.Tensor]:
    return [os.getpid()] * len(batch), batch.mul_(3)


def finish(number: int, row: tuple[int, torch.Tensor]) -> tuple[list[int], torch.Tensor]:
    gpu_worker, output = row
    return [gpu_worker, os.getpid()], output


def start(executor: GPUPoolExecutor, tasks: int, seed: int, batches: bool) -> Iterator[Any]:
    if batches:
        return executor.map_batches(
            work_on_batch,
            range(tasks),
            batch_size=BATCH_SIZE,
            preprocess=partial(decode, seed=seed),
            postprocess=finish,
            return_exceptions=True,
        )
    inputs = (make_input(number, seed) for number in range(tasks))
    return executor.map(work, inputs, buffersize=IN_FLIGHT, return_exceptions=True)


def resident_memory() -> int:
    """Of what lasts for the whole run: this process and its fork server."""
    me = psutil.Process()
    return sum(process.memory_info().rss for process in [me, *me.children()])


def held() -> dict[str, int]:
    gc.collect()
    me = psutil.Process()
    return {
        "processes": len(me.children(recursive=True)),
        "descriptors": me.num_fds(),
        "blocks of shared memory": Path("/proc/self/maps").read_text().count("memfd:gpupool"),
    }


def kill(pid: int, killed: set[psutil.Process]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        # The id came with a result, and may since have passed to a stranger.
        if psutil.Process() in worker.parents():
            worker.kill()
            killed.add(worker)


def run(tasks: int, kills: int, workers: int, seed: int, batches: bool) -> Tally:
    tally = Tally()
    # The last stretch has no kills, so that any which fell behind can catch up.
    due = sorted(random.Random(seed).sample(range(tasks * 9 // 10), kills))
    # Results are checked late, so that one overwritten by a later task is caught.
    unchecked: deque[tuple[int, torch.Tensor]] = deque()

    def check_oldest() -> None:
        number, output = unchecked.popleft()
        if torch.equal(output, make_input(number, seed) * 3):
            tally.right += 1
        else:
            tally.wrong += 1

    with GPUPoolExecutor(workers, retries=RETRIES_FOR_BATCHES if batches else kills) as executor:
        for number, result in enumerate(start(executor, tasks, seed, batches)):
            if number % (tasks // 100) == 0:
                tally.memory.append(resident_memory())
            if batches and (fault := fault_of(number)):
                tally.bad_items += 1
                if type(result) is fault:
                    tally.right += 1
                else:
                    tally.wrong += 1
                continue
            if isinstance(result, BaseException):
                print(f"task {number} was lost: {result!r}", file=sys.stderr)
                continue
            pids, output = result
            unchecked.append((number, output))
            if len(unchecked) > IN_FLIGHT:
                check_oldest()
            if len(tally.killed) < kills and due[len(tally.killed)] <= number:
                kill(pids[len(tally.killed) % len(pids)], tally.killed)
    while unchecked:
        check_oldest()
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=1_000)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batches", action="store_true", help="use map_batches, with bad items")
    options = parser.parse_args()
    if options.kills < 0 or options.tasks < max(1_000, 100 * options.kills):
        parser.error("give at least 1,000 tasks, and 100 for each kill")

    # The fork server stays by design, so start it before taking stock.
    with GPUPoolExecutor(1) as executor:
        executor.submit(int).result()
    before, began = held(), time.monotonic()
    tally = run(options.tasks, options.kills, options.workers, options.seed, options.batches)
    seconds = time.monotonic() - began

    faults = {
        "kills that never happened": options.kills - len(tally.killed),
        "results lost": options.tasks - tally.right - tally.wrong,
        "results wrong": tally.wrong,
        **{f"{name} leaked": max(0, count - before[name]) for name, count in held().items()},
    }
    print(f"{options.tasks:,} tasks, {len(tally.killed):,} kills, {tally.bad_items:,} bad items, {seconds:.1f} s")
    for name, count in faults.items():
        print(f"{name}: {count:,}")
    print(f"memory: peak {max(tally.memory) / MIB:.0f} MiB, {tally.growth() / MIB:+.0f} MiB in the second half")
    passed = not any(faults.values()) and tally.growth() <= ALLOWED_GROWTH
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
