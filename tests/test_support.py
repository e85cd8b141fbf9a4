"""The checks for leaks see what they look for, in whichever form is under test."""

import os
import subprocess

import pytest
import torch

from gpupool import GPUPoolExecutor, share
from tests.support import leaks
from tests.support.memory import backing, holders
from tests.support.scripts import SLEEPER
from tests.support.tasks import LARGE, kept

pytestmark = [pytest.mark.also_portable, pytest.mark.also_windows]


@pytest.mark.smoke
def test_a_pool_that_is_open_shows_in_every_one():
    descriptors, memory = leaks.descriptors(), leaks.shared_memory()
    with GPUPoolExecutor(devices="cpu") as executor:
        worker, child = executor.submit(lambda: (os.getpid(), subprocess.Popen(SLEEPER).pid)).result()
        assert {worker, child} <= leaks.workers()
        assert len(leaks.descriptors() - descriptors) > 2 and leaks.shared_memory() - memory
        shared = share(torch.ones(LARGE))
        inode, _ = backing(shared)
        assert holders(inode) == {os.getpid()}
        executor.submit(lambda x: kept().update(x=x), shared).result()
        assert holders(inode) == {os.getpid(), worker}
