"""Shared memory follows the results that are alive, here and in forks."""

import contextlib
import ctypes
import multiprocessing
import os
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from gpupool._os import chores, forks
from gpupool._shm import arena as arenas
from gpupool._shm.arena import IDLE_SECONDS, Arena
from tests.support import leaks
from tests.support.forms import FORKED
from tests.support.gates import eventually
from tests.support.tasks import identity

pytestmark = [
    pytest.mark.skipif(not FORKED, reason="only Linux can give back part of a segment"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]

MB = 1 << 20
FLOATS = MB // 4


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(chores, "_SECONDS_BETWEEN_ROUNDS", 0.01)


def be_impatient():
    arenas.IDLE_SECONDS = 0.05


def filled(value):
    return torch.from_numpy(np.full(FLOATS, value, np.float32))


def holds(tensor, value):
    """With NumPy, since torch's threads do not survive a fork."""
    return (tensor.numpy() == value).all()


@contextlib.contextmanager
def measuring(pid):
    """Gives the megabytes in the segments that this worker has made so far, also once it has ended."""
    files = {}

    def megabytes():
        for link in Path(f"/proc/{pid}/fd").glob("*"):
            with contextlib.suppress(OSError):
                if leaks.SHARED in os.readlink(link) and link.stat().st_ino not in files:
                    files[link.stat().st_ino] = os.open(link, os.O_RDONLY)
        return sum(os.fstat(fd).st_blocks for fd in files.values()) * 512 // MB

    try:
        yield megabytes
    finally:
        for fd in files.values():
            os.close(fd)


@contextlib.contextmanager
def fork_that_reads(results):
    """At the end it checks that `results` are as they were, having closed its descriptors as a daemon does."""
    go, stay = os.pipe()

    def read():
        os.closerange(3, go)
        os.closerange(go + 1, 1000)
        os.read(go, 1)
        os._exit(not all(holds(one, value) for value, one in enumerate(results)))

    child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
    child.start()
    try:
        yield
    finally:
        os.close(stay)
        os.close(go)
        eventually(lambda: child.exitcode is not None, "the fork to end")
    assert child.exitcode == 0
    child.close()


@pytest.mark.parametrize("devices", ["cpu", pytest.param(None, marks=pytest.mark.gpu)])
def test_a_few_kept_results_hold_only_their_own_pages(new_pool, devices):
    executor = new_pool(devices=devices, initializer=be_impatient)
    with measuring(executor.submit(os.getpid).result()) as megabytes:
        kept = []
        for first in (0, 100):  # the second time in memory that has been given back, and unpinned
            results = list(executor.map(identity, map(filled, range(first, first + 64))))
            assert megabytes() >= 64
            assert all(holds(one, value) for value, one in enumerate(results, first))
            kept += results[::16]
            del results
            eventually(lambda kept=kept: megabytes() == len(kept), "the other pages to go", patience=20)
        assert [one.numpy().mean() for one in kept] == [0, 16, 32, 48, 100, 116, 132, 148]


def test_one_result_kept_from_each_epoch_of_a_forking_loader(new_pool):
    executor = new_pool()
    with measuring(executor.submit(os.getpid).result()) as megabytes:
        kept = []
        for _ in range(6):
            results = list(executor.map(filled, range(12)))
            with fork_that_reads(results):
                kept.append(results[5])
            results.clear()
        assert megabytes() <= 2 * 12 + 6
        assert all(holds(one, 5) for one in kept)


def test_what_only_a_fork_still_reads_stays_until_it_ends(new_pool):
    executor = new_pool(initializer=be_impatient)
    with measuring(executor.submit(os.getpid).result()) as megabytes:
        results = list(executor.map(filled, range(8)))
        with fork_that_reads(results):
            kept = results[3]
            results.clear()
            assert sum(one.numpy().mean() for one in executor.map(filled, [9] * 8)) == 72
            eventually(lambda: megabytes() == 8, "the later results to go", patience=20)
        eventually(lambda: megabytes() == 1, "the fork's results to go", patience=20)
        assert holds(kept, 3)


@pytest.mark.parametrize("forks_first", [False, True])
def test_the_same_after_shutdown(new_pool, forks_first):
    executor = new_pool()
    with measuring(executor.submit(os.getpid).result()) as megabytes:
        results = list(executor.map(filled, range(8)))
        assert megabytes() == 8
        if not forks_first:
            executor.shutdown()
        with fork_that_reads(results):
            executor.shutdown()
            kept = results[3:5]
            results.clear()
        eventually(lambda: megabytes() == 2, "the fork's results to go", patience=20)
        kept.pop()
        eventually(lambda: megabytes() == 1, "one more to go", patience=20)
        assert holds(kept[0], 3)


def test_a_fork_whose_end_cannot_be_seen_keeps_its_results_for_good(new_pool, monkeypatch):
    monkeypatch.setattr(forks.fork_marks, "attach", lambda: None)
    executor = new_pool(initializer=be_impatient)
    results = list(executor.map(filled, range(4)))
    with fork_that_reads(results):
        results.clear()
        assert sum(one.numpy().mean() for one in executor.map(filled, [9] * 8)) == 72


@pytest.mark.parametrize(("unpin", "left"), [(None, b"\7"), (lambda _: False, b"\7"), (lambda _: True, b"\0")])
def test_no_page_of_a_segment_in_use_goes_while_it_may_be_pinned(monkeypatch, unpin, left):
    now = 100.0
    monkeypatch.setattr(arenas, "time", types.SimpleNamespace(perf_counter=lambda: now))
    arena = Arena()
    arena.unpin = unpin
    kept, address = arena.allocate(MB), arena.allocate(MB).address
    ctypes.memset(kept.address, 7, 2 * MB)
    now = arena.tidy() - 0.1
    assert (arena.tidy(), ctypes.string_at(address, 1)) == (100 + IDLE_SECONDS, b"\7")
    now += 0.1
    assert (arena.tidy(), ctypes.string_at(address, 1), ctypes.string_at(kept.address, 1)) == (None, left, b"\7")


def test_a_small_block_does_not_hold_a_large_values_segment():
    arena = Arena()
    large = arena.allocate(200 * MB)
    assert arena.allocate(MB).segment is not large.segment
