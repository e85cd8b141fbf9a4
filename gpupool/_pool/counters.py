"""The running totals behind `stats`."""

import dataclasses

from gpupool._protocol.messages import Done


@dataclasses.dataclass
class Counters:
    """One rank's."""

    tasks: int = 0
    failures: int = 0
    launches: int = 0
    gpu_memory: int | None = None
    computing: float = 0.0
    copying: float = 0.0
    starved: float = 0.0

    def record(self, done: Done) -> None:
        computing, starved, gpu_memory = done.usage
        self.tasks += 1
        self.computing += computing
        self.copying += done.seconds - computing
        self.starved += starved
        if gpu_memory is not None:
            self.gpu_memory = gpu_memory
        # A rank that failed inside a process group has sent its outcome before.
        is_failure = not done.outcomes
        for _, traceback in done.outcomes:
            is_failure |= traceback is not None
        self.failures += is_failure

    def record_loss(self, counted: bool) -> None:
        """`counted`: the task had been reported done."""
        self.tasks += not counted
        self.failures += 1
