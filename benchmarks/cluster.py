"""The pool on a Ray cluster, beside a hand-written Ray actor, and how many GPUs one caller can feed.

Both nodes are on this machine. The caller is on one and each contender's worker on the other, so every tensor passes
between two object stores. The contenders take turns, and every result is checked: the exit status is 1 if any is wrong.
It runs in a network namespace with only loopback, and skips where none can be made. Needs Ray and psutil.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import isolation
from options import count, output_file, positive
from spread import Spread, figure

TARGET = 0.9
MB = 1 << 20
# Tasks that a caller might feed GPUs with: their seconds, and their bytes each way.
WORKLOADS = [(0.01, 4096), (0.1, 4096), (0.1, MB), (0.1, 64 * MB), (1.0, 64 * MB)]


class Job(NamedTuple):
    nbytes: int  # each way
    pause: float  # seconds that the task takes, beside its work
    in_flight: int  # for the hand-written actor


JOBS = {
    "no-op": Job(0, 0.0, 512),
    "4 KB": Job(4096, 0.0, 256),
    # Quick tasks share their messages. These come one at a time, as real ones do, and so show the true cost of one.
    "4 KB, 10 ms": Job(4096, 0.01, 4),
    "64 MB": Job(64 * MB, 0.0, 4),
}


class Pass(NamedTuple):
    rate: float
    # CPU seconds a task: of all the caller's threads, and of its node's raylet, which moves objects between stores.
    caller: float
    raylet: float


Run = Callable[[Job, list[Any]], Iterator[Any]]


def work(pause: float, x: Any) -> Any:
    if pause:
        time.sleep(pause)
    return x * 2


class Actor:
    """It takes and gives arrays, which Ray reads in place from its store, where it would pickle and copy tensors."""

    def __init__(self, device: str, threads: int) -> None:
        import torch

        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        torch.set_num_threads(threads)
        self.device, self.from_numpy = device, torch.from_numpy

    def number(self, pause: float, x: int) -> int:
        return work(pause, x)

    def array(self, pause: float, x: Any) -> Any:
        return work(pause, self.from_numpy(x).to(self.device)).cpu().numpy()


def by_hand(actor: Any, job: Job, items: list[Any]) -> Iterator[Any]:
    import ray

    submit, window = (actor.array if job.nbytes else actor.number).remote, collections.deque()
    # One call for many small results is quicker than one for each.
    at_once = max(1, job.in_flight // 4)
    for item in items:
        window.append(submit(job.pause, item.numpy() if job.nbytes else item))
        if len(window) >= job.in_flight:
            yield from ray.get([window.popleft() for _ in range(at_once)])
    while window:
        yield ray.get(window.popleft())


class Trial:
    def __init__(self, run: Run, job: Job, inputs: list[Any], raylet: Any) -> None:
        self.run, self.job, self.inputs, self.raylet = run, job, inputs, raylet
        self.passes: list[Pass] = []
        self.rate = 0.0

    def time(self, seconds: float, in_full: bool = False) -> Pass:
        """Results are checked by their ends, or else in full."""
        import numpy as np

        inputs, tasks = self.inputs, max(2 * len(self.inputs), round(self.rate * seconds))
        wanted = [(2 * x[0].item(), 2 * x[-1].item()) if self.job.nbytes else 2 * x for x in inputs]
        items, done = [inputs[i % len(inputs)] for i in range(tasks)], 0
        began = time.perf_counter(), time.process_time(), sum(self.raylet.cpu_times()[:2])
        for got in self.run(self.job, items):
            index, done = done % len(inputs), done + 1
            if self.job.nbytes:
                got = got if isinstance(got, np.ndarray) else got.numpy()
                is_right = got.nbytes == self.job.nbytes and (got[0], got[-1]) == wanted[index]
                is_right = is_right and (not in_full or np.array_equal(got, inputs[index].numpy() * 2))
            else:
                is_right = got == wanted[index]
            if not is_right:
                raise AssertionError(f"result {done - 1} is wrong")
        ended = time.perf_counter(), time.process_time(), sum(self.raylet.cpu_times()[:2])
        if done != tasks:
            raise AssertionError(f"{done} results of {tasks}")
        wall, caller, raylet = ((end - start) / tasks for start, end in zip(began, ended, strict=True))
        self.rate = 1 / wall
        return Pass(self.rate, caller, raylet)


@contextlib.contextmanager
def two_nodes(has_gpu: bool, store: int) -> Iterator[Any]:
    """Yields the process of the caller's raylet. Ray is told of a GPU for each contender, and both are the first."""
    import psutil
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        head = cluster.add_node(num_cpus=0, object_store_memory=store, include_dashboard=False)
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": f"{first},{first}"} if has_gpu else {}):
            cluster.add_node(num_cpus=len(os.sched_getaffinity(0)), num_gpus=2 * has_gpu, object_store_memory=store)
        ray.init(cluster.address, logging_level="ERROR")
        yield psutil.Process(head.all_processes["raylet"][0].process.pid)
    finally:
        ray.shutdown()
        cluster.shutdown()


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    import ray
    import torch
    from report import describe_machine

    from gpupool.ray import RayGPUPoolExecutor

    device = "cuda" if torch.cuda.is_available() else "cpu"
    jobs = {name: job for name, job in JOBS.items() if name in arguments.jobs}
    if arguments.quick:
        jobs = {name: job._replace(nbytes=min(job.nbytes, MB)) for name, job in jobs.items()}
    seconds, rounds = (0.05, 1) if arguments.quick else (arguments.seconds, arguments.rounds)
    rows = {}
    with (
        two_nodes(device == "cuda", (256 if arguments.quick else 2048) * MB) as raylet,
        RayGPUPoolExecutor(max_workers=1, devices=device) as executor,
    ):
        # As many threads as the pool's worker takes, which leaves a share to each of a node's GPUs.
        threads = max(1, len(os.sched_getaffinity(0)) // (2 if device == "cuda" else 1))
        elsewhere = {"ray.io/node-id": f"!{ray.get_runtime_context().get_node_id()}"}
        actor = ray.remote(num_cpus=0, num_gpus=int(device == "cuda"), label_selector=elsewhere)(Actor).remote(
            device, threads
        )
        contenders: dict[str, Run] = {
            "gpupool": lambda job, items: executor.map(
                functools.partial(work, job.pause), items, buffersize=8 if job.nbytes >= MB else None
            ),
            "by hand": functools.partial(by_hand, actor),
        }
        for name, job in jobs.items():
            inputs = [torch.rand(job.nbytes // 4) if job.nbytes else number for number in range(1, 5)]
            trials = {who: Trial(run, job, inputs, raylet) for who, run in contenders.items()}
            for trial in trials.values():
                trial.time(0, in_full=True)
                for _ in range(0 if arguments.quick else 2):
                    trial.time(seconds / 2)
            for turn in range(rounds):
                for trial in list(trials.values())[:: -1 if turn % 2 else 1]:
                    trial.passes.append(trial.time(seconds))
            rows[name] = summarise(job, trials) | ({"met": None} if arguments.quick else {})
    return {"machine": describe_machine(device), "device": device, "jobs": rows, **feeding(rows)}


def summarise(job: Job, trials: dict[str, Trial]) -> dict[str, Any]:
    row: dict[str, Any] = {"bytes": job.nbytes}
    for who, trial in trials.items():
        rate, caller, raylet = map(statistics.median, zip(*trial.passes, strict=True))
        rates = [one.rate for one in trial.passes]
        row[who] = {"rate": rate, "rates": rates, "caller_seconds": caller, "raylet_seconds": raylet}
    ratios = [ours / theirs for ours, theirs in zip(row["gpupool"]["rates"], row["by hand"]["rates"], strict=True)]
    ratio = statistics.median(ratios)
    return row | {"ratio": ratio, "ratios": ratios, "met": ratio >= TARGET}


def feeding(rows: dict[str, Any]) -> dict[str, Any]:
    """Worked out, not measured: how many GPUs one core's worth of the caller's time would keep busy."""
    if not {"4 KB, 10 ms", "64 MB"} <= rows.keys():
        return {}
    per_task, large = rows["4 KB, 10 ms"]["gpupool"]["caller_seconds"], rows["64 MB"]
    per_byte = max(0.0, large["gpupool"]["caller_seconds"] - per_task) / (2 * large["bytes"])
    fed = [
        {
            "task_seconds": seconds,
            "bytes_each_way": nbytes,
            "gpus": seconds / (per_task + 2 * nbytes * per_byte),
            "gigabits_each_way_per_gpu": 8e-9 * nbytes / seconds,
        }
        for seconds, nbytes in WORKLOADS
    ]
    return {"caller_seconds_per_task": per_task, "caller_seconds_per_byte": per_byte, "fed": fed}


def as_text(figures: dict[str, Any]) -> str:
    from report import VERDICTS, table

    verdicts = VERDICTS | {None: "applies at full size"}
    rates = [["tasks/s", "gpupool", "by hand", "ratio", f"at least {TARGET:g}"]]
    costs = [["CPU ms a task", "gpupool's caller", "its raylet", "by hand: caller", "its raylet"]]
    for name, row in figures["jobs"].items():
        both = row["gpupool"], row["by hand"]
        spreads = [str(Spread.of(one["rates"])) for one in both]
        rates.append([name, *spreads, Spread.of(row["ratios"]).text("x"), verdicts[row["met"]]])
        costs.append([name, *(figure(1e3 * one[f"{who}_seconds"]) for one in both for who in ("caller", "raylet"))])
    parts = [table(rates), table(costs)]
    if "fed" in figures:
        per_task, per_byte = figures["caller_seconds_per_task"], figures["caller_seconds_per_byte"]
        fed = [["task, ms", "KB each way", "GPUs for one core of the caller", "Gbit/s each way for each GPU"]]
        for seconds, nbytes, gpus, gigabits in map(dict.values, figures["fed"]):
            fed.append([figure(1e3 * seconds), figure(nbytes / 1024), figure(gpus), figure(gigabits)])
        parts += [f"The caller spends {figure(1e3 * per_task)} ms a task and {figure(1e3 * MB * per_byte)} ms a MB."]
        parts += [table(fed)]
    return "\n\n".join([*parts, "; ".join(f"{name}: {fact}" for name, fact in figures["machine"].items())])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seconds", type=positive, default=0.6, help="of one timed pass (default: 0.6)")
    parser.add_argument("--rounds", type=count, default=3, help="timed passes for each contender (default: 3)")
    parser.add_argument("--json", type=output_file, metavar="PATH", help="also write the figures here")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: only shows that everything works")
    arguments = parser.parse_args()
    if not isolation.is_inside():
        if obstacle := isolation.obstacle():
            print(f"skipped: Ray probes an outside address, and no network namespace can be made here ({obstacle})")
            return 0
        return isolation.run_inside(sys.executable, *sys.argv)
    figures = measure(arguments)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")
    print(as_text(figures))
    return 0


if __name__ == "__main__":
    sys.exit(main())
