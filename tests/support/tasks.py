"""Tasks that travel by name. A worker imports this module far quicker than a file of tests."""

import ctypes
import os
import shlex
import subprocess
import sys

import torch

from gpupool import current_worker
from tests.support.forms import WINDOWS
from tests.support.gates import PATIENCE

# Counts of float32 elements on either side of the size at which a tensor leaves the message, and of the size at
# which it is copied beside a task.
SMALL, LARGE = 16, 530_400

_kept = {}


def kept():
    """A dict that lasts as long as the process that asks."""
    return _kept


def identity(value):
    return value


def throw(error):
    raise error


def on_every_worker(executor, count, gate, function):
    """The result of `function()` on each of `count` workers."""
    futures = [executor.submit(lambda: (gate.meet(count), function())[1]) for _ in range(count)]
    return [future.result() for future in futures]


def shell_holding_the_gil(command):
    """No other Python thread of this process runs until `command` ends."""
    ctypes.PyDLL(None).system(command.encode())


def hold_the_gil(gate):
    """Wait for `gate` to open, inside one C call."""
    if WINDOWS:
        program = "import os, sys, time\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.01)"
        waiter = subprocess.Popen([sys.executable, "-c", program, gate.folder / "open"])
        ctypes.PyDLL("kernel32").WaitForSingleObject(ctypes.c_void_p(int(waiter._handle)), 1000 * PATIENCE)
        return waiter.kill()
    opened = shlex.quote(str(gate.folder / "open"))
    shell_holding_the_gil(f"for _ in $(seq 6000); do [ -e {opened} ] && break; sleep 0.01; done")


def refill(size, value):
    """Return the same storage every time, holding `value`."""
    if size not in _kept:
        _kept[size] = torch.empty(size, device=current_worker().device)
    return _kept[size].fill_(value)


def refill_through_dlpack(size, value):
    """Return a new storage every time, over the same memory, as from another array library."""
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(refill(size, value)))


def train(model, optimizer, inputs, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return model, optimizer


def whereabouts(*args):
    return os.getpid(), current_worker()
