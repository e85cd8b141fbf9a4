"""What each rank has done, and in one sentence, what limits the job."""

import dataclasses
from collections.abc import Sequence
from typing import overload

from gpupool._os import machine
from gpupool._table import Table

# The share of the workers' time at which something else than computing is worth naming.
_NOTABLE = 0.3
_SMALL_TASK_SECONDS = 0.001


@dataclasses.dataclass(frozen=True)
class WorkerStats:
    """Totals for one rank, over all the workers that have held it. Times are in seconds."""

    rank: int
    device: str
    state: str
    pid: int | None
    tasks: int
    failures: int
    restarts: int
    # The bytes that torch has reserved on the GPU, as of the last task. None on the CPU.
    gpu_memory: int | None
    computing: float
    # Moving and unpacking values, where that was not hidden behind computing.
    copying: float
    # Waiting for the caller in the middle of a job.
    starved: float
    # The class of a model that this GPU worker runs on the CPU, while it leaves its GPU unused.
    cpu_model: str | None = None
    # The `name` of the task that it is running, if that has one. It is set only then: a checkpoint's keys may hold the
    # state that the first release gave this class.
    running: str | None = dataclasses.field(default=None, init=False, repr=False)


@dataclasses.dataclass(frozen=True)
class StageStats:
    """Totals for one stage of a `map_batches`: "preprocess", "fn" or "postprocess"."""

    name: str
    # How many processes run it.
    workers: int
    items: int
    seconds: float
    # The share of those processes' time that it has taken, from 0 to 1.
    busy: float


def _verdict_on(stages: Sequence[StageStats]) -> str:
    (gpu,) = [stage for stage in stages if stage.name == "fn"]
    on_cpu = [stage for stage in stages if stage is not gpu]
    if max(gpu.busy, sum(stage.busy for stage in on_cpu)) < 0.5:
        return (
            "The caller limits the job, since no stage is busy half of the time: have it read items and results "
            "sooner, move its work into preprocess and postprocess, or use a larger batch_size."
        )
    if gpu.seconds / gpu.workers >= sum(stage.seconds / stage.workers for stage in on_cpu):
        return (
            f"fn limits the job, at {gpu.busy:.0%} of its workers' time: make it faster, with a larger batch_size or "
            "half precision, or add GPUs."
        )
    slowest = max(on_cpu, key=lambda stage: stage.seconds)
    return (
        f"{slowest.name} limits the job, at {slowest.busy:.0%} of {slowest.workers} CPU workers' time: make it faster, "
        "move some of its work into fn, or use more cores."
    )


class Stats(Sequence[WorkerStats]):
    """What `stats()` returns: each rank's totals at that moment. Printed, it is a table and a verdict."""

    # Those of the pool's latest `map_batches`, unless it has run other tasks since.
    stages: tuple[StageStats, ...] = ()

    def __init__(self, workers: Sequence[WorkerStats], stages: Sequence[StageStats] = ()) -> None:
        self._workers = tuple(workers)
        if stages:  # otherwise its state is as the first release's, which a checkpoint's keys may hold
            self.stages = tuple(stages)

    def __len__(self) -> int:
        return len(self._workers)

    @overload
    def __getitem__(self, index: int) -> WorkerStats: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[WorkerStats]: ...
    def __getitem__(self, index: int | slice) -> WorkerStats | Sequence[WorkerStats]:
        return self._workers[index]

    @property
    def verdict(self) -> str:
        """One sentence on what limits the job, and what to try."""
        tasks = sum(one.tasks for one in self)
        failures = sum(one.failures for one in self)
        computing = sum(one.computing for one in self)
        copying = sum(one.copying for one in self)
        starved = sum(one.starved for one in self)
        total = computing + copying + starved or 1.0
        if model := next((one.cpu_model for one in self if one.cpu_model), None):
            return (
                f'The CPU limits the job, since {model} runs there and the GPU is unused: pass to_device="all", '
                "or move the model to current_worker().device."
            )
        if not tasks:
            return "No task has finished yet, so run some work and ask again."
        if absent := [one for one in self if one.state in ("out of service", "resting")]:
            return (
                f"Worker {absent[0].rank}, on {absent[0].device}, is {absent[0].state} and limits the job: "
                "see its warning, and run `python -m gpupool`."
            )
        if any(stage.name == "fn" and stage.seconds for stage in self.stages):
            return _verdict_on(self.stages)
        if any(stage.name == "fn" and stage.items for stage in self.stages):
            return "The job is too short to judge, since each worker's first batch is not timed: give it more items."
        if failures > tasks / 2:
            return f"Failures limit the job ({failures} of {tasks} tasks): read one of their errors."
        if computing / total < 1 - _NOTABLE and (computing + copying) / tasks < _SMALL_TASK_SECONDS:
            return (
                f"The cost of each task limits the job, since a task computes for only {computing / tasks * 1e6:.0f} "
                "microseconds: give each one more work, with larger batches or a chunksize."
            )
        if starved / total > _NOTABLE and starved > copying:
            return (
                f"The caller limits the job, since workers are starved {starved / total:.0%} of the time: keep more "
                "tasks in flight (map, a larger buffersize), share the data, or load it inside the tasks."
            )
        if copying / total > _NOTABLE:
            return (
                f"Copying limits the job, at {copying / total:.0%} of the workers' time: share what many tasks use, "
                "send smaller dtypes and return less, or try workers_per_device=2."
            )
        if unused := len([one for one in self if not one.tasks]):
            return f"Too few tasks limit the job, since {unused} of {len(self)} workers had none: cut the work finer."
        return (
            f"Computing limits the job, at {computing / total:.0%} of the workers' time: make the function faster "
            "or add GPUs, and if they are not fully used, try more workers_per_device."
        )

    def _tables(self) -> list[Table]:
        header = (
            "rank",
            "device",
            "state",
            "tasks",
            "failures",
            "restarts",
            "GPU memory",
            "computing",
            "copying",
            "starved",
        )
        rows = [
            (
                *(
                    one.rank,
                    one.device,
                    f"{one.state} {one.running or ''}".rstrip(),
                    one.tasks,
                    one.failures,
                    one.restarts,
                ),
                "" if one.gpu_memory is None else machine.size_in_words(one.gpu_memory),
                *(f"{seconds:.2f} s" for seconds in (one.computing, one.copying, one.starved)),
            )
            for one in self
        ]
        if not self.stages:
            return [Table("", header, rows, self.verdict)]
        stages = [(one.name, one.workers, one.items, f"{one.seconds:.2f} s", f"{one.busy:.0%}") for one in self.stages]
        return [Table("", header, rows), Table("", ("stage", "workers", "items", "time", "busy"), stages, self.verdict)]

    def __repr__(self) -> str:
        return "\n".join(table.as_text() for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.as_html() for table in self._tables())
