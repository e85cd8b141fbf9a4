"""What `share` saves: the memory of a dataset on four workers, and the time to move its slices to a GPU and back.

Every result is checked. The exit status is 1 if any is wrong.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from checking import WrongResultError
from contenders import Limit, shared_slices
from jobs import JOBS, make_case
from options import positive
from report import describe_machine
from timing import Effort, Run, Trial, median_rate
from values import rounds

from gpupool import GPUPoolExecutor, share

WORKERS = 4
JOB = JOBS["roundtrip"]

held = None


def hold(dataset: torch.Tensor) -> int:
    """Keep the dataset and read all of it, as a worker that trains on it does."""
    global held
    held = dataset
    return int(dataset.sum())


def proportional_gigabytes(pids: list[int]) -> float:
    """A page that n processes map counts as 1/n in each, so the sum is what they cost together."""
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / 1e9


def memory_cost(gigabytes: float, prepare: Callable[[torch.Tensor], torch.Tensor]) -> float:
    """How much the caller and its workers grow. CPU workers, so that every copy is in the memory measured."""
    count = round(gigabytes * 1e9 / 8)
    with GPUPoolExecutor(WORKERS, devices="cpu") as ex:
        ex.run_all(hold, torch.arange(8))
        pids = [os.getpid(), *ex.run_all(os.getpid)]
        before = proportional_gigabytes(pids)
        dataset = prepare(torch.arange(count))
        if ex.run_all(hold, dataset) != [count * (count - 1) // 2] * WORKERS:
            raise WrongResultError("a worker's sum of the dataset is wrong")
        return proportional_gigabytes(pids) - before


def compare_memory(gigabytes: float) -> None:
    print(f"\nProportional set size of a {gigabytes:g} GB dataset, over the caller and {WORKERS} workers", flush=True)
    for title, prepare, copies in (("shared", share, 2), ("unshared", lambda dataset: dataset, WORKERS + 2)):
        if copies * gigabytes * 1e9 > 0.9 * psutil.virtual_memory().available:
            print(f"  {title:9} skipped: it may need {copies * gigabytes:g} GB. Give a smaller --gigabytes.")
        else:
            print(f"  {title:9} {memory_cost(gigabytes, prepare):7.3f} GB", flush=True)


def compare_rates(device: str, seconds: float) -> None:
    scale = "full" if device == "cuda" else "quick"
    inputs, answers = make_case(JOB, scale, device)
    slices = shared_slices(inputs)

    def rate(run: Run) -> float:
        return median_rate(Trial(run, answers).measure(Effort(seconds, JOB.fewest))) * JOB.units(inputs, 1)

    print(f"\nSlices of {inputs[0].nbytes >> 20} MB, to one worker on {device} and back", flush=True)
    with GPUPoolExecutor(1) as ex:
        link = rate(Limit(device, scale, Path()).bind(JOB, inputs)) if device == "cuda" else None
        if link:
            print(f"  {'the link':9} {link:7.1f} GB/s, both ways at once", flush=True)
        for title, items in (("shared", slices), ("unshared", inputs)):
            figure = rate(lambda count, items=items: ex.map(JOB.task, rounds(items, count)))
            print(
                f"  {title:9} {figure:7.1f} GB/s" + (f", {figure / link:.0%} of the link" if link else ""), flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=positive, default=4, help="the dataset's size (default: 4)")
    parser.add_argument("--seconds", type=positive, default=0.4, help="the length of one timed pass (default: 0.4)")
    parser.add_argument("--only", choices=["memory", "rate"])
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print("; ".join(f"{name}: {fact}" for name, fact in describe_machine(device).items()))
    if arguments.only != "memory":
        compare_rates(device, arguments.seconds)
    if arguments.only != "rate":
        compare_memory(arguments.gigabytes)


if __name__ == "__main__":
    try:
        main()
    except WrongResultError as error:
        sys.exit(f"Wrong: {error}")
