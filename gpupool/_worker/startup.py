"""A new process's first and last steps: take the caller's environment, pin, and only then touch CUDA."""

import atexit
import contextlib
import functools
import gc
import os
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import threadpoolctl
import torch

from gpupool._common import forks, identity
from gpupool._common.board import Board
from gpupool._common.channel import Channel, Pipe, Stream
from gpupool._common.errors import summarise
from gpupool._common.launch import Ends
from gpupool._common.messages import Found, Probe, Setup, StartFailed
from gpupool._worker.cuda import CudaDevice
from gpupool._worker.device import Device
from gpupool._worker.interrupts import Interrupts
from gpupool._worker.library import Library
from gpupool._worker.loop import Worker
from gpupool._worker.nvidia.device import NvidiaDevice


@functools.cache
def _thread_pools() -> Any:
    return threadpoolctl.ThreadpoolController()


@functools.cache
def preload() -> None:
    """A fork server does this once, for all its workers."""
    _thread_pools()
    np.random.seed()
    gc.freeze()  # a worker's collections then neither visit nor copy torch's own objects
    gc.enable()


def run_and_exit(ends: Ends, caller: int = 0, prepare: Callable[[], None] = lambda: None) -> NoReturn:
    """`prepare` runs once the environment is the caller's."""
    code = 1
    try:
        _run(ends, caller, prepare)
        code = 0
    except (EOFError, ConnectionError):
        pass  # the caller has gone
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _run(ends: Ends, caller: int, prepare: Callable[[], None]) -> None:
    preload()
    stream = Stream.adopt(ends.channel, caller)
    channel = forks.private(Channel(stream))
    interrupts = Interrupts(Board.open(ends.board), ends.dumps)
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
    tickets = forks.private(Pipe(ends.tickets))
    landings = Stream.adopt(ends.landings, caller)
    try:
        _make_own(setup)
        device = _open_device(setup, landings, interrupts.board)
    except Exception as error:
        channel.put(StartFailed(summarise(error), traceback.format_exc()))
        channel.flush(wait=True)
        return
    identity.assume(identity.WorkerInfo(device.torch_device, setup.gpu_index, setup.rank, setup.world_size))
    if setup.library is not None:
        Library(*setup.library, setup.rank).install()
    Worker(channel, stream, tickets, interrupts, device, is_remote=setup.library is not None).serve(messages[1:])
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for output in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            output.flush()


def _open_device(setup: Setup, landings: Stream, board: Board) -> Device:
    if setup.gpu_index is None:
        return Device(landings)
    return NvidiaDevice(landings, board, setup.max_locked) if torch.version.cuda else CudaDevice(landings)


def _probe() -> Found:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return Found(torch._C._cuda_getDeviceCount(), "")
    return Found(0, "; ".join(str(warning.message) for warning in caught))


def _make_own(setup: Setup) -> None:
    """Replace what this process has from its launcher."""
    sys.argv = setup.argv
    sys.modules["__main__"] = types.ModuleType("__main__")
    torch.seed()
    np.random.seed()
    if setup.threads is not None:
        os.environ["OMP_NUM_THREADS"] = str(setup.threads)  # for libraries and processes yet to start
        torch.set_num_threads(setup.threads)
        _thread_pools().select(user_api="blas").limit(limits=setup.threads)
