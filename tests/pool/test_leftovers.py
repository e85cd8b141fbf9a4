"""However a pool ends, it leaves no process, descriptor or shared memory."""

import gc
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from gpupool import GPUPoolExecutor
from tests.support import leaks
from tests.support.checks import assert_passes, checks_in
from tests.support.faults import KILL, wait_until_gone
from tests.support.forms import WINDOWS
from tests.support.gates import eventually
from tests.support.scripts import SLEEPER, environment
from tests.support.skips import not_on_windows
from tests.support.tasks import LARGE

pytestmark = pytest.mark.also_portable

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.also_windows
@pytest.mark.parametrize("ending", [pytest.param("shutdown", marks=pytest.mark.smoke), "kill_workers", "forgotten"])
def test_nothing_is_left_of_a_pool(new_pool, gate, ending):
    def task(x):
        gate.hold()
        return x + 1, os.getpid(), subprocess.Popen(SLEEPER).pid

    # The fork server stays, so it must be there before the count.
    with new_pool() as first:
        first.submit(int).result()
    descriptors, memory = leaks.descriptors(), leaks.shared_memory()
    executor = GPUPoolExecutor(devices="cpu")
    future = executor.submit(task, torch.ones(LARGE))
    if ending == "forgotten":
        del executor
        gc.collect()
    gate.open()
    result, *pids = future.result()
    if ending != "forgotten":
        getattr(executor, ending)()
    wait_until_gone(*pids)
    assert result.sum() == 2 * LARGE
    del result, future
    eventually(lambda: leaks.descriptors() <= descriptors, "the descriptors to close", patience=20)
    eventually(lambda: leaks.shared_memory() <= memory, "the memory to be freed", patience=20)


def test_a_thread_that_a_task_left_running_does_not_hold_up_shutdown(new_pool):
    def task():
        threading.Thread(target=threading.Event().wait, args=(120,)).start()
        return os.getpid()

    executor = new_pool()
    pid = executor.submit(task).result()
    executor.shutdown(wait=False)
    wait_until_gone(pid)


@pytest.mark.smoke
@pytest.mark.also_windows
def test_killing_the_caller_ends_all_that_it_started(tmp_path):
    command = [sys.executable, PROGRAMS / "killed.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE) as caller:
        try:
            forks, pids = (list(map(int, caller.stdout.readline().split())) for _ in range(2))
            assert len(pids) >= 4 and all(map(leaks.is_alive, pids))
        finally:
            caller.kill()
    try:
        wait_until_gone(*pids)
        assert WINDOWS or leaks.is_alive(*forks)
    finally:
        for pid in filter(leaks.is_alive, forks + pids):
            os.kill(pid, KILL)


@pytest.mark.parametrize("name", checks_in(PROGRAMS / "disturbed.py"))
@not_on_windows("it forks, and sets limits that Windows lacks")
def test_a_caller_that_is_interrupted_forks_or_is_short_of_descriptors(name):
    assert_passes(PROGRAMS / "disturbed.py", name)
