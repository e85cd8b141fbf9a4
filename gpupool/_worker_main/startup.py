"""A new worker's first and last steps. It takes its environment, which assigns its GPU, before it touches CUDA."""

import contextlib
import functools
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import threadpoolctl
import torch

from gpupool._code.worker import main_module
from gpupool._errors import is_gpu_full, summarise
from gpupool._features.batched import worker as batched
from gpupool._features.map_batches import worker as map_batches
from gpupool._features.reports import worker as reports
from gpupool._features.run_all import worker as run_all
from gpupool._features.stream import worker as stream
from gpupool._internals import of_python, of_torch
from gpupool._os import affinity, forks
from gpupool._os.ipc import Connection, Pipe
from gpupool._protocol.channel import Channel
from gpupool._protocol.messages import GPUCount, Probe, Setup, StartFailed
from gpupool._protocol.status_page import StatusPage
from gpupool._protocol.worker_fds import WorkerFds
from gpupool._ray.node.remote_importer import RemoteImporter
from gpupool._worker import group_libraries
from gpupool._worker.interrupts import Interrupts
from gpupool._worker.loop import Worker
from gpupool._worker_info import WorkerInfo, set_current_worker
from gpupool._worker_main import preload
from gpupool._worker_main.own_device import open_device

# Those with a part in the worker. Each has an `install`, which joins it to the core.
_FEATURES = batched, map_batches, run_all, stream


@functools.lru_cache(maxsize=1)
def _thread_pools(modules_loaded: int) -> Any:
    """Looking for them is slow, so it is done again only after an import."""
    return threadpoolctl.ThreadpoolController()


def warm_up() -> None:
    """A fork server does this for all its workers, after its imports."""
    np.random.seed()
    _thread_pools(len(sys.modules))
    gc.freeze()  # a worker's collections then neither visit nor copy the libraries' own objects
    gc.enable()


def run_and_exit(fds: WorkerFds, caller: int = 0, prepare: Callable[[], None] = lambda: None) -> NoReturn:
    """`prepare` runs once the environment is the caller's."""
    code = 1
    try:
        _run(fds, caller, prepare)
        code = 0
    except (EOFError, ConnectionError):
        pass  # the caller has gone
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _run(fds: WorkerFds, caller: int, prepare: Callable[[], None]) -> None:
    warm_up()
    connection = Connection.adopt(fds.channel, caller)
    channel = forks.close_in_forks(Channel(connection))
    interrupts = Interrupts(StatusPage.open(fds.status_page), fds.dumps)
    while not (messages := channel.receive(wait=True)):
        pass
    setup = messages[0]
    assert isinstance(setup, Probe | Setup)
    for name in os.environ.keys() - setup.environment.keys():
        del os.environ[name]
    os.environ.update(setup.environment)
    prepare()
    if isinstance(setup, Probe):
        channel.put(_probe())
        channel.flush(wait=True)
        return
    tickets = forks.close_in_forks(Pipe(fds.tickets))
    affinity.keep_to(setup.cores)
    try:
        if setup.module_server is not None:
            RemoteImporter(*setup.module_server).install()
        preload.import_all(setup.preload)
        _make_own(setup)
        device = open_device(setup, interrupts.status_page)
    except Exception as error:
        channel.put(StartFailed(summarise(error), traceback.format_exc(), is_gpu_full(error)))
        channel.flush(wait=True)
        return
    set_current_worker(WorkerInfo(device.torch_device, setup.gpu_index, setup.rank, setup.world_size))
    worker = Worker(setup, channel, connection, tickets, interrupts, device)
    worker.definitions.main.install()
    for feature in _FEATURES:
        feature.install(worker)
    reports.install(worker, fds.reports)
    if setup.is_in_group:
        group_libraries.enter_group()
    elif len(setup.gpu_uuids) > 1:
        group_libraries.forbid_reruns_of_the_script()
    worker.run(messages[1:])
    of_python.finish_as_at_exit()
    for output in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            output.flush()


def _probe() -> GPUCount:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return GPUCount(of_torch.gpu_count(), "")
    return GPUCount(0, "; ".join(str(warning.message) for warning in caught))


def _make_own(setup: Setup) -> None:
    """Replace what this process has from its launcher."""
    sys.argv = setup.argv
    main_module.make(setup.script)
    torch.seed()
    np.random.seed()
    if setup.threads is not None:
        os.environ["OMP_NUM_THREADS"] = str(setup.threads)  # for libraries and processes yet to start
        torch.set_num_threads(setup.threads)
        _thread_pools(len(sys.modules)).select(user_api="blas").limit(limits=setup.threads)
