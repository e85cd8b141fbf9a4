"""The caller's cost, and how many GPUs it can feed: its ceiling over one GPU's rate. Only one GPU is measured.

The ceiling is the rate against CPU workers that compute nothing, with the job's sizes of argument and result. Such a
worker must still copy a large result, which a GPU's does not, so `gpus_at_most` is the same with the result left out.
CPU time is that of all the caller's threads, at the ceiling. Bytes are those of argument and result together.
"""

import functools
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from contenders import shared_slices
from jobs import JOBS, Job, make_case
from timing import Effort, Pass, median_rate
from values import convert, size_of

from gpupool import GPUPoolExecutor
from scaling.common import Row, Settings, mapping, pool, stand_in, stand_in_answers

WORKERS = 8
LARGE = 1 << 20  # bytes


class Measured(NamedTuple):
    job: Job
    inputs: list[Any]
    answer: Any
    passes: list[Pass]


def cpu_per_task(passes: list[Pass]) -> float:
    return statistics.median(one.cpu_seconds / one.tasks for one in passes)


def on_one_device(settings: Settings) -> Iterator[Measured]:
    cases = {}
    with pool(1, settings.device) as executor:
        for job in JOBS.values():
            if job.retries or job.chunksize > 1:
                continue
            if job.mode == "map":
                arguments = job, settings.scale, settings.device
                case = make_case(*arguments) if job.is_exact else executor.submit(make_case, *arguments).result()
                # What a worker made lies in shared memory, and a user's inputs do not.
                cases[job.name] = [[convert(item, torch.clone) for item in items] for items in case]
                del case
            elif job.mode != "shared":
                continue
            inputs, answers = cases[job.base or job.name]
            inputs = shared_slices(inputs) if job.mode == "shared" else inputs
            effort = Effort(0.1 * settings.stretch, 2 if settings.quick else job.fewest)
            passes = mapping(executor, job.task, inputs, answers, job.tolerance).measure(effort)
            yield Measured(job, inputs, answers[0], passes)


def ceiling(executor: GPUPoolExecutor, it: Measured, with_result: bool, effort: Effort) -> list[Pass]:
    if it.job.draw is None:
        return mapping(executor, it.job.task, it.inputs, it.inputs).measure(effort)
    result = (tuple(it.answer.shape), it.answer.dtype) if with_result else None
    task = functools.partial(stand_in, 0, result)
    return mapping(executor, task, it.inputs, stand_in_answers(result, it.inputs)).measure(effort)


def run(settings: Settings) -> Iterator[Row]:
    measured = list(on_one_device(settings))
    workers = 2 if settings.quick else WORKERS
    effort = Effort(0.1 * settings.stretch, 6 * workers, workers=workers)
    with pool(workers, "cpu") as executor:
        for it in measured:
            passes = ceiling(executor, it, True, effort)
            lighter = ceiling(executor, it, False, effort) if size_of(it.answer) >= LARGE else passes
            one, most, cpu = median_rate(it.passes), median_rate(passes), cpu_per_task(passes)
            nbytes = size_of(it.inputs[0]) + size_of(it.answer)
            yield {
                "job": it.job.name,
                "bytes_in": size_of(it.inputs[0]),
                "bytes_out": size_of(it.answer),
                "one_gpu_tasks_per_s": one,
                "one_gpu_cpu_us_per_task": cpu_per_task(it.passes) * 1e6,
                "ceiling_tasks_per_s": most,
                "cpu_us_per_task": cpu * 1e6,
                "cpu_ns_per_byte": cpu / nbytes * 1e9 if nbytes else None,
                "gpus": most / one,
                "gpus_at_most": max(most, median_rate(lighter)) / one,
            }
