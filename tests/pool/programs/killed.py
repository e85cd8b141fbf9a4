"""Waits to be killed at the worst moment. Prints its own fork's id, then a line of those that must end with it."""

import contextlib
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from gpupool import GPUPoolExecutor
from tests.support.faults import stuck_in_c
from tests.support.forms import PORTABLE, WINDOWS
from tests.support.gates import Gate
from tests.support.scripts import SLEEPER


def start():
    executor = GPUPoolExecutor(2, devices="cpu")
    return executor, executor.submit(os.getppid).result()


# The thread that made the pool ends, and the pool must not end with it.
with ThreadPoolExecutor(1) as thread:
    executor, server = thread.submit(start).result()

met, stuck = Gate("met"), Gate("stuck")
children = list(executor.map(lambda _: met.meet(2) and subprocess.Popen(SLEEPER).pid, range(2)))
executor.submit(stuck_in_c, stuck)
stuck.wait_for()

# This fork outlives the caller, with whatever descriptors it inherited.
forks = [] if WINDOWS else [os.fork()]
if forks == [0]:
    time.sleep(120)
    os._exit(0)

watchdogs = []
for pid in psutil.pids() if PORTABLE else ():
    with contextlib.suppress(ProcessLookupError):
        if os.getpgid(pid) in met.arrivals() and pid not in met.arrivals() + children:
            watchdogs.append(pid)
assert len(watchdogs) == 2 * PORTABLE

print(*forks)
print(server, *met.arrivals(), *children, *watchdogs, flush=True)
time.sleep(120)
