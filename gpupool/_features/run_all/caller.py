"""`run_all`: one task on every worker, alone or as a `torch.distributed` group."""

import contextlib
import queue
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

import torch

from gpupool import _ipython as ipython
from gpupool._errors import SECONDS_FOR_THE_CAUSE, is_lost_peer
from gpupool._features.run_all import JOIN
from gpupool._os import interruptible
from gpupool._pool.pool import Pool
from gpupool._pool.task import INTERRUPT_GRACE, AnyThreadReceiver, Results, Task


class _Ranks(AnyThreadReceiver):
    """Receives the result of each rank's task, for the thread that waits in `gather`."""

    def __init__(self) -> None:
        self.cell = ipython.cell
        self.reports: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()

    def settle(self, task: Task, results: Results) -> None:
        ((value, error),) = results
        self.reports.put((task.rank or 0, value, error))

    def withdrawn(self, task: Task) -> None:
        self.reports.put((task.rank or 0, None, CancelledError()))

    def retried(self) -> None:
        pass

    def gather(self, count: int, in_group: bool) -> list[Any]:
        """The values by rank, or the first error that is not just the echo of another rank's failure."""
        values: list[Any] = [None] * count
        echo: BaseException | None = None
        deadline = 0.0
        try:
            for _ in range(count):
                timeout = None if echo is None else max(0.0, deadline - time.perf_counter())
                try:
                    rank, values[rank], error = interruptible.get(self.reports, timeout)
                except queue.Empty:
                    break
                if error is not None and not (in_group and is_lost_peer(error)):
                    raise error
                if error is not None and echo is None:
                    echo = error
                    deadline = time.perf_counter() + SECONDS_FOR_THE_CAUSE
            if echo is not None:
                raise echo
            return values
        finally:
            error = echo = None  # or the traceback would hold its own exception, and through that the pool


def run_all(pool: Pool, function: Callable[..., Any], args: tuple[Any, ...], process_group: bool) -> list[Any]:
    pool.check_open()
    call, item, warn = pool.encoder.submission(pool.encoder.origin(function), function, args, {})
    warn()
    devices = [slot.device for slot in pool.supervisor.scheduler.slots]
    ranks = _Ranks()
    tasks = [Task(call, [item], ranks, 0 if process_group else pool.retries) for _ in devices]
    with contextlib.ExitStack() as stack:
        action = None
        if process_group:
            # NCCL refuses two ranks on one card, even in MIG instances of their own, and tensors on the CPU.
            has_mig = any("MIG-" in setup.environment.get("CUDA_VISIBLE_DEVICES", "") for setup in pool.backend.setups)
            suits_nccl = "cpu" not in devices and len(set(devices)) == len(devices) and not has_mig
            backend = "cpu:gloo,cuda:nccl" if suits_nccl and torch.distributed.is_nccl_available() else "gloo"
            action = JOIN, pool.backend.rendezvous(stack), backend
        for rank, task in enumerate(tasks):
            task.rank = rank
            task.action = action
        try:
            pool.post_all(tasks)
            del tasks, task, item
            return ranks.gather(len(devices), process_group)
        except BaseException as error:
            if process_group or isinstance(error, KeyboardInterrupt):
                pool.cancel(lambda receiver: receiver is ranks, INTERRUPT_GRACE)
            raise
