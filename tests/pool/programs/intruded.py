"""A caller that meets Ctrl-C, or a signal handler that uses the pool, at any place in any call.

Its argument is how many places to try in each. It is a program because Ctrl-C can cost a descriptor.
"""

import concurrent.futures
import contextlib
import signal
import sys
import threading

import pytest
import torch

from gpupool import GPUPoolExecutor, share
from gpupool._os import interruptible
from tests.pool.intruders import cut_in, some_places
from tests.support.checks import check
from tests.support.gates import PATIENCE

PLACES = int(sys.argv[1]) if sys.argv[1:] else 25
# Too large to ride in a message.
ROW = torch.arange(10_000)

# A program started in the background inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
pool = GPUPoolExecutor(1, devices="cpu")
negate = pool.batched(torch.neg)
other_thread = concurrent.futures.ThreadPoolExecutor(1)


def submit():
    assert torch.equal(pool.submit(lambda x: x + ROW, ROW).result(PATIENCE), 2 * ROW)


def wait_and_cancel():
    futures = [pool.submit(abs, -number) for number in range(2)]
    futures[1].cancel()
    assert not concurrent.futures.wait(futures, PATIENCE).not_done


def read_maps():
    assert list(pool.map(abs, [-1, -2], timeout=PATIENCE)) == [1, 2]
    assert next(pool.map(abs, iter([-1, -2, -3]), buffersize=1, timeout=PATIENCE)) == 1


def read_streams():
    assert list(pool.stream(range, 2)) == [0, 1]
    with pool.stream(range, 9) as stream:
        assert next(stream) == 0


def run_all():
    assert pool.run_all(abs, -1) == [1]


def call_batched():
    assert negate(ROW[1]) == -1
    assert torch.equal(negate(ROW), -ROW)
    assert negate.submit(ROW[2]).result(PATIENCE) == -2


def use_share():
    assert pool.submit(torch.sum, share(ROW)).result(PATIENCE) == ROW.sum()


def map_batches():
    assert list(pool.map_batches(torch.neg, ROW[:3], batch_size=2, cpu_workers=1)) == [0, -1, -2]


USES = [submit, wait_and_cancel, read_maps, read_streams, run_all, call_batched, use_share, map_batches]


def assert_ctrl_c_is_raised(work, place):
    """Unless `work` never gets that far, since waits make some runs longer than others."""
    presses = []

    def press():
        presses.append(place)
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        cut_in(work, place, press)
        assert not presses, "Ctrl-C was lost"


@check
def ctrl_c_is_raised_and_later_calls_work_on_any_thread():
    for use in USES:
        for place in some_places(use, PLACES):
            assert_ctrl_c_is_raised(use, place)
            other_thread.submit(use).result(PATIENCE)


@check
def ctrl_c_in_a_batched_call_costs_other_threads_nothing():
    is_over = threading.Event()

    def keep_calling():
        while not is_over.is_set():
            futures = [negate.submit(row) for row in ROW[:3]]
            assert negate(ROW[3]) == -3
            assert [future.result(PATIENCE) for future in futures] == [0, -1, -2]

    calling = other_thread.submit(keep_calling)
    try:
        for place in some_places(call_batched, 6 * PLACES):
            assert_ctrl_c_is_raised(call_batched, place)
    finally:
        is_over.set()
    calling.result(PATIENCE)


@check
def ctrl_c_in_shutdown_is_raised_and_the_pool_ends():
    places = cut_in(GPUPoolExecutor(1, devices="cpu").shutdown, None, None)
    for place in range(0, places, max(1, 4 * places // PLACES)):
        ending = GPUPoolExecutor(1, devices="cpu")
        future = ending.submit(abs, -1)
        assert_ctrl_c_is_raised(ending.shutdown, place)
        other_thread.submit(ending.shutdown).result(PATIENCE)
        assert future.done()


@check
def ctrl_c_in_a_finalizer_is_raised_after_it():
    class Finalized:
        def __del__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Finalized()
        submit()


@check
def a_handler_that_uses_the_pool_works_or_raises_and_harms_nothing():
    interruptible._SECONDS_UNTIL_SUSPECT = 0.05
    successes = []

    def handler():
        try:
            use()
        except RuntimeError as error:
            assert "cannot wait for the pool here" in str(error)
        else:
            successes.append(use)

    for use in USES:
        for place in some_places(use, PLACES):
            cut_in(use, place, handler)
    assert set(successes) == set(USES)


@check
def the_pool_still_shuts_down():
    other_thread.submit(pool.shutdown).result(PATIENCE)
