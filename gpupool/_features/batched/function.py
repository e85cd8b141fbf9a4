"""Calling a batched function in a worker, in the context and with the globals of its `batched` call."""

import time
from collections.abc import Callable
from typing import Any

import torch

from gpupool._errors import GPUPoolError
from gpupool._protocol import payloads
from gpupool._protocol.messages import Run
from gpupool._serialize.layout import WRITE_TO_READ_ONLY
from gpupool._worker.interrupts import Interrupt
from gpupool._worker.loop import Worker

_NO_ARGUMENTS = payloads.plain(())
# A value, or an error.
Result = tuple[Any, BaseException | None]


class BatchedFunction:
    """The user's function in one worker. It is loaded again only if something else has run since its last batch."""

    def __init__(self, run: Run, worker: Worker) -> None:
        self._run = run
        self._worker = worker
        self._runner = worker.runner
        self._function: Any = None
        # `Runner.loads` when it was last loaded, unless that no longer stands.
        self._loaded_at: int | None = None

    def call(self, use: Callable[[Any], Any]) -> Result:
        """`use(function)`: between tasks, or on behalf of the task that is running."""
        task = self._runner.current
        value, error = self._between_tasks(use) if task is None else self._within_task(task, use)
        if self._worker.definitions.wrote_to_read_only(self._run):
            self._unload()
            return None, error or GPUPoolError(WRITE_TO_READ_ONLY)
        return value, error

    def _between_tasks(self, use: Callable[[Any], Any]) -> Result:
        interrupts = self._worker.interrupts
        interrupts.stop_clock(time.perf_counter())
        interrupts.status_page.batches += 1
        value, error = self._load_and_use(use, interrupts.start_clock)
        self._runner.context.leave()
        self._runner.completion.wait_for_kernels(error)
        interrupts.status_page.batches += 1
        self._runner.timer.other_work()
        return value, error

    def _within_task(self, task: Run, use: Callable[[Any], Any]) -> Result:
        self._worker.transfers.device.adopt_thread()  # it may be any of the task's
        self._unload()
        try:
            with self._runner.context.aside():
                result = self._load_and_use(use, lambda now: None)
        finally:
            self._unload()
        self._worker.transfers.device.synchronize()
        self._worker.definitions.prepare(task)
        return result

    def _load_and_use(self, use: Callable[[Any], Any], start_clock: Callable[[float], None]) -> Result:
        runner = self._runner
        task = runner.current
        runner.current = self._run
        try:
            if self._loaded_at != runner.loads:
                self._unload()
                self._function, _, _ = runner.load(self._run, _NO_ARGUMENTS, (), [])
                self._loaded_at = runner.loads
            start_clock(time.perf_counter())
            if runner.context.inference:
                with torch.inference_mode():
                    return use(self._function), None
            return use(self._function), None
        except Interrupt:
            raise
        except BaseException as error:
            self._unload()
            return None, error
        finally:
            runner.current = task

    def _unload(self) -> None:
        self._function = None
        self._loaded_at = None
