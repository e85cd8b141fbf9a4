"""Fresh tasks for which no worker can be replaced, because each has an open stream."""

import time
from collections.abc import Collection

from gpupool._pool.task import Task
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._scheduler.lifecycle import NEVER

# Seconds that such a task waits while nobody reads the streams. Their reader may well be waiting for that task.
PATIENCE = 10.0


class ShutOut:
    """Has a worker's streams give way if they can, and otherwise says when to give up. It is the supervisor's."""

    def __init__(self) -> None:
        self.deadline = NEVER
        # The tasks that the workers had finished, when the deadline was set.
        self._finished = 0

    def hopeless(self, tasks: list[Task], workers: Collection[WorkerHandle]) -> list[Task]:
        """Call it after each plan, with the tasks that are shut out. Returns those to fail."""
        if not tasks or self._make_way(tasks, workers) or any(worker.tasks for worker in workers):
            self.deadline = NEVER
            return []
        now = time.perf_counter()
        finished = sum(worker.counters.tasks for worker in workers)
        if self.deadline == NEVER or finished != self._finished:
            self.deadline = now + PATIENCE
            self._finished = finished
        if now < self.deadline:
            return []
        self.deadline = NEVER
        return tasks

    def _make_way(self, tasks: list[Task], workers: Collection[WorkerHandle]) -> bool:
        if all(task.priority < 0 for task in tasks):  # a stream that gave way would be first in line again
            return False
        for worker in workers:
            if worker.open_streams and all(stream.can_give_way for stream in worker.open_streams):
                for stream in list(worker.open_streams):
                    stream.give_way()
                return True
        return False
