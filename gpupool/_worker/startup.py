"""A new process's first and last steps: take the caller's environment, pin, and only then touch CUDA."""

import atexit
import contextlib
import functools
import io
import multiprocessing
import os
import socket
import sys
import threading
import time
import traceback
import types
import warnings
from typing import Any

import numpy as np
import threadpoolctl
import torch

from gpupool._common import forks, identity
from gpupool._common.board import Board
from gpupool._common.channel import Channel
from gpupool._common.errors import summarise
from gpupool._common.launch import Descriptors
from gpupool._common.messages import Found, Probe, Setup, StartFailed
from gpupool._worker.cuda import CudaDevice
from gpupool._worker.device import Device
from gpupool._worker.interrupts import Interrupts
from gpupool._worker.loop import Worker


@functools.cache
def _thread_pools() -> Any:
    return threadpoolctl.ThreadpoolController()


def preload() -> None:
    """Do once, before the forks, what each worker would otherwise do itself."""
    _thread_pools()
    np.random.seed()


def run(descriptors: Descriptors) -> None:
    channel = forks.private(Channel(socket.socket(fileno=descriptors.channel)))
    interrupts = Interrupts(Board.open(descriptors.board))
    while not (messages := channel.receive(wait=True)):
        pass
    setup = messages[0]
    assert isinstance(setup, Probe | Setup)
    os.environ.clear()
    os.environ.update(setup.environment)
    if isinstance(setup, Probe):
        channel.put(_probe())
        channel.flush(wait=True)
        return
    tickets = forks.private(io.FileIO(descriptors.tickets, "r"))
    landings = forks.private(io.FileIO(descriptors.landings, "w"))
    try:
        _make_own(setup)
        device = Device(landings) if setup.gpu_index is None else CudaDevice(landings, setup.max_locked)
    except Exception as error:
        channel.put(StartFailed(summarise(error), traceback.format_exc()))
        channel.flush(wait=True)
        return
    identity.assume(identity.WorkerInfo(device.torch_device, setup.gpu_index, setup.rank, setup.world_size))
    Worker(channel, tickets, interrupts, device).serve(messages[1:])
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _probe() -> Found:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return Found(torch._C._cuda_getDeviceCount(), "")
    return Found(0, "; ".join(str(warning.message) for warning in caught))


def _make_own(setup: Setup) -> None:
    """Replace what this process has in common with every other fork of the server."""
    sys.argv = setup.argv
    sys.modules["__main__"] = types.ModuleType("__main__")
    time.tzset()
    torch.seed()
    np.random.seed()
    # Python 3.14 would start a task's `DataLoader` workers afresh, where no class from a script or cell exists.
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]
    if setup.threads is not None:
        os.environ["OMP_NUM_THREADS"] = str(setup.threads)  # for libraries and processes yet to start
        torch.set_num_threads(setup.threads)
        _thread_pools().select(user_api="blas").limit(limits=setup.threads)
