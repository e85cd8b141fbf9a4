"""Waits to be killed at the worst moment. Prints its own fork's id, then those that must end with it."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from gpupool import GPUPoolExecutor
from tests.support.faults import stuck_in_c
from tests.support.gates import Gate


def start():
    executor = GPUPoolExecutor(2, devices="cpu")
    return executor, executor.submit(os.getppid).result()


# The thread that made the pool ends, and the pool must not end with it.
with ThreadPoolExecutor(1) as thread:
    executor, server = thread.submit(start).result()

met, stuck = Gate("met"), Gate("stuck")
children = list(executor.map(lambda _: met.meet(2) and subprocess.Popen(["sleep", "120"]).pid, range(2)))
executor.submit(stuck_in_c, stuck)
stuck.wait_for()

# This fork outlives the caller, with whatever descriptors it inherited.
if (fork := os.fork()) == 0:
    time.sleep(120)
    os._exit(0)

print(fork, server, *met.arrivals(), *children, flush=True)
time.sleep(120)
