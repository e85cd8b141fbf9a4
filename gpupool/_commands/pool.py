"""The pool that runs shell commands, and the task that runs one."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import gpupool
from gpupool._commands.logs import Attempt
from gpupool._options import Options
from gpupool._os import processes, shell

if TYPE_CHECKING:
    from gpupool._launch.backend import Backend


class CommandPool(gpupool.GPUPoolExecutor):
    """Its workers are assigned their GPUs as usual, but never open them, so a command has all of the GPU's memory."""

    # By rank, as the caller counts them.
    devices: list[str]

    def _open(self, options: Options, make_backend: Callable[[], Backend]) -> None:
        def make_without_cuda() -> Backend:
            backend = make_backend()
            backend.setups = [setup._replace(gpu_index=None) for setup in backend.setups]
            self.devices = backend.devices
            return backend

        super()._open(options, make_without_cuda)


class Exit(NamedTuple):
    """How a command ended by itself."""

    status: int
    # The command lines of the processes that it left, which end with its worker.
    left_running: list[str]


def run_command(attempt: Attempt, environment: dict[str, str]) -> Exit:
    """In a worker. Reports the worker's `rank` as the command starts.

    `environment` is the user's own. The worker's has more in it, which is meant for Python tasks.
    """
    from gpupool._launch import discovery  # it imports torch, for which a bad argument should not wait

    worker = gpupool.current_worker()
    assert worker is not None
    environment = discovery.with_gpu_assigned(environment, os.environ["CUDA_VISIBLE_DEVICES"])
    # Python holds back what it prints to a file, and loses that when it is stopped or crashes.
    environment = {"PYTHONUNBUFFERED": "1", **environment}
    began = processes.Moment.now()
    with attempt.new_log() as log:
        gpupool.report(rank=worker.rank)
        process = shell.start(attempt.line.command, environment, log)
    try:
        status = process.wait()
    except KeyboardInterrupt:
        # The command's processes have had SIGTERM. They may clean up until the pool kills this worker, and them.
        shell.wait_for_children()
        raise
    if status == 0:
        attempt.record_success()  # here and at once, since the caller may be stopped or killed before it hears
    return Exit(status, shell.left_running(began))
