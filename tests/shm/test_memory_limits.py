"""Machines with little memory to spare."""

import mmap
import os
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.forms import FORKED
from tests.support.tasks import identity

# `mmap` has this flag only from Python 3.13.
MAP_NORESERVE = 0x4000


@pytest.mark.skipif(not FORKED, reason="only Linux's own form has memfds")
def test_a_tensor_larger_than_any_block_so_far_needs_no_room_in_dev_shm(new_pool):
    def in_dev_shm():
        return {line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm" in line}

    before, executor = in_dev_shm(), new_pool()
    for megabytes in (1, 80):
        x = torch.arange(megabytes * 2**17)
        got, used = executor.submit(lambda x: (x + 1, in_dev_shm()), x).result()
        assert torch.equal(got, x + 1)
        assert used | (in_dev_shm() - before) == set()


@pytest.mark.parametrize("place", ["argument", "result"])
def test_a_request_past_the_machines_memory_is_a_clear_error(new_pool, place):
    size = 4 * (psutil.virtual_memory().total + psutil.swap_memory().total)

    def untouched():
        return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), dtype=torch.uint8)

    executor = new_pool()
    pid = executor.submit(os.getpid).result()
    future = executor.submit(identity, untouched()) if place == "argument" else executor.submit(untouched)
    with pytest.raises(MemoryError, match="memory"):
        future.result()
    assert executor.submit(os.getpid).result() == pid
