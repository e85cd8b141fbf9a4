"""The running totals behind `stats`."""

import dataclasses
import time

from gpupool._protocol.messages import Done


@dataclasses.dataclass
class Counters:
    """One rank's totals, over all its workers. `WorkerStats` says what each means."""

    tasks: int = 0
    failures: int = 0
    launches: int = 0
    gpu_memory: int | None = None
    computing: float = 0.0
    copying: float = 0.0
    starved: float = 0.0
    cpu_model: str | None = None

    def record(self, done: Done) -> None:
        computing, starved, gpu_memory = done.usage
        self.tasks += 1
        self.computing += computing
        self.copying += done.seconds - computing
        self.starved += starved
        if gpu_memory is not None:
            self.gpu_memory = gpu_memory
        # A rank that failed inside a process group has sent its outcome before.
        if not done.outcomes:
            self.failures += 1
        for _, traceback in done.outcomes:
            if traceback is not None:
                self.failures += 1
                break

    def record_loss(self, was_done: bool) -> None:
        """A task was lost with its worker. If it had been reported done, it has been counted already."""
        if not was_done:
            self.tasks += 1
        self.failures += 1


@dataclasses.dataclass
class StageTotals:
    """`StageStats` says what each means."""

    workers: int = 0
    items: int = 0
    seconds: float = 0.0


class StageCounters:
    """One `map_batches`' totals, by stage."""

    def __init__(self, names: list[str]) -> None:
        self.totals = {name: StageTotals() for name in names}
        # From the end of its first batch to its latest work.
        self.seconds = 0.0
        self._began: float | None = None
        # All ranks' `tasks` then. While they are no more, this call is what the pool last did.
        self.tasks_at_last_event = 0

    def start_clock(self) -> None:
        self._began = self._began or time.perf_counter()

    def add(self, name: str, items: int, seconds: float) -> None:
        self.totals[name].items += items
        self.totals[name].seconds += seconds
        if self._began is not None:
            self.seconds = time.perf_counter() - self._began
