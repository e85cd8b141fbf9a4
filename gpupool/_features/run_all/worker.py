"""Joining a `torch.distributed` process group for one task, and leaving no trace of it."""

import contextlib
import functools
import gc
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from gpupool._distributed import variables
from gpupool._errors import GPUPoolError
from gpupool._features.run_all import JOIN
from gpupool._internals import of_torch
from gpupool._protocol.messages import Failed, Outcome, Run
from gpupool._worker import group_libraries
from gpupool._worker.loop import Worker
from gpupool._worker_info import current_worker

_POLL_SECONDS = 0.002
_NO_TRANSPORT = "unsupported gloo device"
# How the variables begin that accelerate, transformers and Lightning set for themselves in a group.
_SET_BY_LIBRARIES = "ACCELERATE_", "FSDP_", "MASTER_", "PARALLELISM_CONFIG_"


def _is_about_the_group(name: str) -> bool:
    return name in variables.OF_OTHER_LAUNCHERS or name.startswith(_SET_BY_LIBRARIES)


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    """Left set, they would make libraries go distributed in later tasks."""
    before = dict(os.environ)
    for name in variables.OF_OTHER_LAUNCHERS:
        os.environ.pop(name, None)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in {*values, *filter(_is_about_the_group, [*before, *os.environ])}:
            if name in before:
                os.environ[name] = before[name]
            else:
                os.environ.pop(name, None)


def _meet(store: Any, point: str, world_size: int) -> None:
    """Torch's own waits are in C, where an interrupt cannot reach them."""
    arrived = store.add(point, 1)
    while arrived < world_size:
        time.sleep(_POLL_SECONDS)
        arrived = store.add(point, 0)


def _leave(excepthook: Callable[..., object], held: list[object]) -> None:
    if dist.is_initialized():
        held += of_torch.gloo_backends()  # of the groups that the task has made
        dist.destroy_process_group()
    sys.excepthook = excepthook  # torch wraps it once more for each group
    gc.collect()  # the sockets close with the last reference, and that is what releases the other ranks
    held.clear()


def _join(rendezvous: str | tuple[str, int], backend: str, afterwards: contextlib.ExitStack) -> None:
    worker = current_worker()
    assert worker is not None
    rank, world_size = worker.rank, worker.world_size
    # A worker sees one GPU, so to other libraries each is a node of its own.
    values = variables.of_place(rank, world_size, per_node=1)
    if isinstance(rendezvous, str):
        values |= {"MASTER_ADDR": variables.LOCALHOST, **variables.ON_LOOPBACK}
    else:
        values["MASTER_ADDR"] = rendezvous[0]
    if worker.gpu_index is None:
        values |= variables.ON_CPU
    afterwards.enter_context(_variables(values))
    afterwards.enter_context(group_libraries.set_aside())
    group_libraries.enter_group()
    stores: Any = dist
    store = stores.FileStore(rendezvous, -1) if isinstance(rendezvous, str) else stores.TCPStore(*rendezvous)
    _meet(store, "arrived", world_size)
    held: list[object] = []
    afterwards.callback(_leave, sys.excepthook, held)
    gpu = None if backend == "gloo" else worker.device  # or NCCL's barrier would guess one from the rank
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, device_id=gpu)
    except RuntimeError as error:
        if _NO_TRANSPORT not in str(error):
            raise
        raise GPUPoolError(
            f"run_all cannot make a process group: this build of torch {torch.__version__} has no transport for gloo "
            f'("{_NO_TRANSPORT}"). That is a bug in its builds for Windows, from 2.8 to at least 2.10. '
            "Install one without it, such as 2.7.1, or leave out process_group=True."
        ) from error
    held += of_torch.gloo_backends()  # now, since the task may destroy the group itself
    _meet(store, "connected", world_size)  # or a quick rank could leave while another still dials it


def install(worker: Worker) -> None:
    def join(function: Callable[..., Any], meeting_point: str | tuple[str, int], backend: str) -> Callable[..., Any]:
        afterwards = contextlib.ExitStack()
        worker.runner.after_task = functools.partial(leave, afterwards)
        worker.interrupts.stop_clock(math.inf)  # waiting for the other ranks is no running time
        _join(meeting_point, backend, afterwards)
        return function

    def leave(afterwards: contextlib.ExitStack, run: Run, outcomes: list[Outcome]) -> None:
        _, traceback = outcomes[0]
        if traceback is not None:  # report it before our leaving makes the other ranks fail
            worker.outbox.put(Failed(run.ticket, outcomes.pop()))
            worker.outbox.flush()
        with contextlib.suppress(RuntimeError):  # a group that has lost a rank may not close cleanly
            afterwards.close()

    worker.runner.actions[JOIN] = join
