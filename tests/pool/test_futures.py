"""The executor and its futures behave as those of `concurrent.futures` do."""

import asyncio
import concurrent.futures as cf
import operator
import os
import queue

import pytest
import torch

from gpupool import WorkerCrashedError
from tests.support import leaks
from tests.support.gates import PATIENCE, eventually
from tests.support.tasks import LARGE, SMALL, identity, throw

pytestmark = pytest.mark.contract


@pytest.mark.smoke
def test_a_task_runs_in_another_process_behind_a_standard_future(pool):
    future = pool.submit(os.getpid)
    assert isinstance(pool, cf.Executor)
    assert isinstance(future, cf.Future)
    assert future.result() != os.getpid()
    assert (future.done(), future.running(), future.cancel()) == (True, False, False)
    assert future.exception() is None


def test_every_keyword_goes_to_the_function(pool):
    keywords = dict.fromkeys(["fn", "self", "timeout", "retries", "device", "to_device"], 1)
    assert pool.submit(lambda *args, **kwargs: (args, kwargs), 2, **keywords).result() == ((2,), keywords)


@pytest.mark.smoke
def test_a_task_can_be_cancelled_until_it_starts(solo, gates):
    gate, never = gates(), gates()
    running, waiting, last = solo.submit(gate.hold, 1), solo.submit(never.arrive), solo.submit(abs, -3)
    gate.wait_for()
    assert (running.running(), waiting.running()) == (True, False)
    assert (running.cancel(), waiting.cancel()) == (False, True)
    gate.open()
    assert (running.result(), last.result()) == (1, 3)
    assert not cf.wait([waiting], PATIENCE).not_done
    assert never.arrivals() == []
    with pytest.raises(cf.CancelledError):
        waiting.result()


def test_giving_up_on_a_result_leaves_the_task_running(solo, gate):
    future = solo.submit(gate.hold, "late")
    with pytest.raises(cf.TimeoutError):
        future.result(timeout=0.01)
    gate.open()
    assert future.result() == "late"


def test_wait_and_as_completed_see_tasks_in_the_order_they_end(pool, gate):
    slow, failing = pool.submit(gate.hold), pool.submit(throw, KeyError())
    for when in (cf.FIRST_COMPLETED, cf.FIRST_EXCEPTION):
        assert cf.wait([slow, failing], PATIENCE, when) == ({failing}, {slow})
    finished = cf.as_completed([slow, failing], PATIENCE)
    assert isinstance(next(finished).exception(), KeyError)
    gate.open()
    assert list(finished) == [slow]


def test_callbacks_run_once_for_every_ending_even_after_one_raises(solo, gate):
    called = queue.SimpleQueue()
    futures = [solo.submit(gate.hold), solo.submit(throw, KeyError()), solo.submit(int)]
    for future in futures:
        future.add_done_callback(lambda _: 1 / 0)
        future.add_done_callback(called.put)
    assert futures[2].cancel()
    gate.open()
    assert {called.get(timeout=PATIENCE) for _ in futures} == set(futures)
    assert isinstance(futures[1].exception(), KeyError)
    assert solo.submit(abs, -1).result() == 1
    assert called.empty()


def test_a_callback_can_submit_the_next_task(pool):
    end = cf.Future()

    def follow(future):
        if future.result() == 50:
            end.set_result(50)
        else:
            pool.submit(operator.add, future.result(), 1).add_done_callback(follow)

    pool.submit(int).add_done_callback(follow)
    assert end.result(PATIENCE) == 50


def test_asyncio_can_await_results_and_errors(pool):
    async def main():
        run = asyncio.get_running_loop().run_in_executor
        calls = run(pool, pow, 2, 5), run(pool, int, "five")
        return await asyncio.gather(*calls, return_exceptions=True)

    value, error = asyncio.run(main())
    assert value == 32
    assert isinstance(error, ValueError)


def test_many_threads_each_get_their_own_results(pool):
    def client(number):
        inputs = [torch.full((SMALL if i % 5 else LARGE,), 100.0 * number + i) for i in range(20)]
        futures = [pool.submit(identity, x) for x in inputs]
        results = [*pool.map(identity, inputs), *(future.result() for future in futures)]
        return all(torch.equal(got, x) for got, x in zip(results, inputs * 2, strict=True))

    with cf.ThreadPoolExecutor(6) as threads:
        assert all(threads.map(client, range(6)))


def test_leaving_the_block_finishes_the_work_and_ends_the_workers(new_pool):
    with new_pool(2) as executor:
        futures = [executor.submit(os.getpid) for _ in range(50)]
    assert not any(leaks.is_alive(future.result(timeout=0)) for future in futures)
    executor.shutdown()
    with pytest.raises(RuntimeError, match="shutdown"):
        executor.submit(int)
    with pytest.raises(RuntimeError, match="shutdown"):
        executor.map(abs, [1])


def test_an_ordinary_error_in_the_block_still_finishes_the_work(new_pool):
    with pytest.raises(KeyError), new_pool() as executor:
        futures = [executor.submit(abs, -i) for i in range(20)]
        raise KeyError
    assert [future.result(timeout=0) for future in futures] == list(range(20))


@pytest.mark.parametrize("cancel_futures", [False, True])
def test_shutdown_without_waiting(new_pool, gate, cancel_futures):
    executor = new_pool()
    running = executor.submit(gate.hold, "finished")
    waiting = [executor.submit(abs, -i) for i in range(20)]
    (pid,) = gate.wait_for()
    executor.shutdown(wait=False, cancel_futures=cancel_futures)
    if cancel_futures:
        eventually(lambda: all(future.cancelled() for future in waiting), "the cancellations")
    gate.open()
    assert running.result() == "finished"
    if not cancel_futures:
        assert [future.result() for future in waiting] == list(range(20))
    eventually(lambda: not leaks.is_alive(pid), "the worker to end")


def test_shutdown_warns_once_about_failures_that_nobody_read(new_pool):
    executor = new_pool()
    assert executor.submit(throw, KeyError()).exception() is not None
    cf.wait([executor.submit(operator.truediv, 1, 0) for _ in range(3)])
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
        executor.shutdown()
        executor.shutdown()
    (warning,) = (w for w in caught if w.category is RuntimeWarning)
    assert "KeyError" not in str(warning.message)


def test_a_dead_worker_fails_its_task_and_is_replaced(solo):
    doomed, after = solo.submit(os._exit, 3), solo.submit(torch.neg, torch.ones(1))
    assert isinstance(doomed.exception(), WorkerCrashedError)
    assert after.result().item() == -1
