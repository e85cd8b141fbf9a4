"""`future.interrupt`, and `await future`."""

import asyncio
import os
import signal

import pytest
import torch

from gpupool import TaskInterruptedError, report


def ignore_interrupts(gate):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gate.hold()


@pytest.mark.contract
def test_it_stops_one_task_and_the_future_ends_after_the_clean_up(solo, gates):
    training, saving = gates(), gates()

    def train():
        try:
            training.hold()
        except KeyboardInterrupt:
            saving.hold()
            report(saved=True)
            return "half trained"

    future = solo.submit(train)
    waiting, behind = solo.submit(os.getpid), solo.submit(os.getpid)
    (pid,) = training.wait_for()
    assert waiting.interrupt() and waiting.cancelled()
    assert future.interrupt(grace=60)
    saving.wait_for()
    assert future.interrupt(grace=60) and not future.done()
    saving.open()
    assert list(future.reports()) == [{"saved": True}]
    assert isinstance(future.exception(), TaskInterruptedError)
    assert behind.result() == pid
    assert not behind.interrupt() and behind.result() == pid


def test_an_error_in_the_clean_up_is_its_cause_and_brings_no_retry(solo, gate):
    def train():
        try:
            gate.hold()
        finally:
            raise torch.OutOfMemoryError("while saving")

    future = solo.options(retries=2).submit(train)
    gate.wait_for()
    future.interrupt(grace=60)
    assert isinstance(future.exception(), TaskInterruptedError) and "while saving" in str(future.exception().__cause__)
    assert solo.submit(lambda: len(gate.arrivals())).result() == 1


def test_killing_its_worker_costs_no_other_task_and_brings_no_retry(new_pool, gates):
    pool = new_pool(2, retries=2)
    stubborn, other, counted = gates(), gates(), gates()
    future = pool.submit(ignore_interrupts, stubborn)
    beside = pool.options(retries=0).submit(other.hold, "untouched")
    assert stubborn.wait_for() and other.wait_for()
    ahead = [pool.options(retries=0).submit(counted.arrive) for _ in range(4)]
    assert future.interrupt(grace=0)
    with pytest.raises(TaskInterruptedError, match="longer grace"):
        future.result()
    other.open()
    assert beside.result() == "untouched" and [one.result() for one in ahead] == [None] * 4
    assert (len(stubborn.arrivals()), len(counted.arrivals())) == (1, 4)


def test_a_task_that_waits_for_its_retry_is_interrupted(new_pool, gates):
    starting, crashed = gates(), gates()
    pool = new_pool(initializer=lambda: crashed.arrivals() and starting.hold(), retries=1)
    future = pool.submit(lambda: crashed.arrive() or os._exit(1))
    starting.wait_for()
    assert future.interrupt() and isinstance(future.exception(), TaskInterruptedError)


@pytest.mark.parametrize(("grace", "error"), [(-1, ValueError), (None, TypeError), ("2", TypeError)])
def test_a_bad_grace_is_refused(solo, grace, error):
    with pytest.raises(error, match="grace"):
        solo.submit(int).interrupt(grace)


def test_await_gives_results_and_errors_and_leaves_the_loop_free(solo, gate):
    async def main():
        held = solo.submit(gate.hold, 1)
        asyncio.get_running_loop().call_soon(gate.open)
        assert await held == 1 and await held == 1
        futures = solo.submit(abs, -2), solo.submit(int, "x"), solo.submit(next, iter(()))
        return await asyncio.gather(*futures, return_exceptions=True)

    value, error, stop = asyncio.run(main())
    assert value == 2 and isinstance(error, ValueError) and isinstance(stop.__cause__, StopIteration)


def test_cancelling_the_coroutine_interrupts_the_task_unless_it_is_shielded(solo, gates):
    first, second = gates(), gates()
    running, waiting, shielded = solo.submit(first.hold), solo.submit(int), solo.submit(second.hold, 3)
    first.wait_for()

    async def main():
        for awaitable in (asyncio.shield(shielded), waiting, running):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(awaitable, 0.01)
        with pytest.raises(asyncio.CancelledError):
            await waiting
        with pytest.raises(TaskInterruptedError):
            await running
        second.open()
        return await shielded

    assert asyncio.run(main()) == 3
