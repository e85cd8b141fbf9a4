"""Who can call a predictor, and how it shares the workers with ordinary tasks."""

import asyncio
import concurrent.futures as cf
import contextlib
import os
import pickle
import threading

import numpy as np
import pytest
import torch

from gpupool import per_worker
from tests.support import leaks
from tests.support.gates import PATIENCE, eventually
from tests.support.predictors import ask, outcomes
from tests.support.tasks import LARGE, SMALL, identity

pytestmark = [pytest.mark.also_portable, pytest.mark.also_windows]


def play(predict, agent, size=SMALL):
    """Whether each of a run of calls, unlike any other agent's, came back negated."""
    return all((predict(np.full(size, k)) == -k).all() for k in range(100 * agent, 100 * agent + 20))


@pytest.mark.smoke
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_from_threads(pool, serve, size):
    predict = serve(pool, np.negative)
    with cf.ThreadPoolExecutor(6) as threads:
        assert all(threads.map(lambda agent: play(predict, agent, size), range(6)))


def test_from_asyncio(solo, serve):
    predict = serve(solo, torch.neg, exactly=5)

    async def main():
        return await asyncio.gather(*(asyncio.wrap_future(predict.submit(k)) for k in range(5)))

    assert asyncio.run(main()) == [0, -1, -2, -3, -4]


def test_many_calls_can_be_submitted_before_any_is_read(pool, serve):
    rows = np.arange(1000).repeat(500).reshape(1000, 500)
    np.testing.assert_array_equal(ask(serve(pool, np.negative), rows), -rows)


def test_a_cancelled_call_disturbs_no_other(solo, serve, gate):
    predict = serve(solo, gate.hold)
    futures = [predict.submit(k) for k in range(3)]
    assert isinstance(futures[1], cf.Future)
    futures[1].cancel()
    gate.open()
    assert outcomes([futures[0], futures[2], predict.submit(3)]) == [0, 2, 3]


def test_a_callback_may_submit_the_next_call(solo, serve, gate):
    predict, following = serve(solo, gate.hold), []
    predict.submit(1).add_done_callback(lambda done: following.append(predict.submit(done.result() + 1)))
    gate.open()
    assert outcomes(eventually(lambda: following)) == [2]


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_from_forks_of_a_process_that_is_calling_it_too(pool, serve, fork, size):
    predict = serve(pool, np.negative)
    assert play(predict, 0, size)
    clients = [fork(lambda agent=agent: play(predict, agent, size)) for agent in (1, 2, 3)]
    assert play(predict, 4, size)
    assert all(client.result() for client in clients)


def test_a_fork_can_send_large_tensors_after_its_parent_used_torchs_threads(solo, serve, fork):
    predict, frame = serve(solo, torch.neg), torch.ones(8 * LARGE) * 2
    predict(frame)
    assert fork(lambda: (predict(frame).numpy() == -2).all()).result()


def test_a_call_in_flight_at_a_fork_is_answered_in_the_parent(solo, serve, fork, gate):
    predict = serve(solo, gate.hold)
    earlier = predict.submit(1)
    client = fork(lambda: int(predict(2)))
    gate.open()
    assert (earlier.result(PATIENCE), client.result()) == (1, 2)


def test_calls_from_different_processes_share_a_batch(solo, serve, fork):
    predict = serve(solo, lambda batch: batch.sum() - batch, exactly=3)
    clients = [fork(lambda k=k: int(predict(k))) for k in (1, 10, 100)]
    assert [client.result() for client in clients] == [110, 101, 11]


def test_large_frames_go_through_shared_memory_that_is_reused(solo, serve, fork):
    solo.submit(int).result()  # the worker has started, whichever tests ran before
    predict = serve(solo, lambda frames: frames[:, 0])

    def blocks_used():
        before, used = leaks.shared_memory(), set()
        for k in range(30):
            assert predict(np.full(LARGE, k)) == k
            used |= leaks.shared_memory() - before
        return len(used)

    assert 0 < fork(blocks_used).result() < 10


def test_dropping_a_copy_leaves_the_original_working(solo, serve):
    predict = serve(solo, torch.neg)
    assert [pickle.loads(pickle.dumps(predict))(k) for k in range(3)] == [0, -1, -2]
    assert predict(3) == -3


def test_from_tasks_of_another_pool(pool, serve, new_pool):
    predict = serve(pool, np.negative)
    assert list(new_pool(2).map(play, [predict] * 4, range(4))) == [True] * 4


def test_from_a_task_of_the_same_pool_it_runs_there_as_a_batch_of_one(pool, serve):
    predict = serve(pool, lambda batch: [(os.getpid(), batch.tolist())], exactly=2)
    answers = pool.run_all(lambda: [predict(1), predict.submit(2).result()])
    assert answers == [[(pid, [1]), (pid, [2])] for pid in pool.run_all(os.getpid)]


def test_from_a_thread_that_a_task_of_the_same_pool_waits_for(solo, serve):
    predict = serve(solo, torch.neg)

    def task():
        with cf.ThreadPoolExecutor(1) as threads:
            return threads.submit(lambda: predict.submit(1).result(PATIENCE / 4)).result()

    assert solo.submit(task).result() == -1


def test_from_a_batch_of_the_same_pool(solo, serve):
    inner = serve(solo, torch.neg)
    assert ask(serve(solo, lambda batch: [int(inner(k)) for k in batch.tolist()]), [1, 2]) == [-1, -2]


def test_calls_are_spread_over_all_workers(pool, serve, gate):
    predict = serve(pool, gate.hold, max_batch_size=1)
    futures = [predict.submit(k) for k in range(16)]
    eventually(lambda: len(set(gate.arrivals())) == 2, "a batch on each worker", patience=20)
    gate.open()
    assert outcomes(futures) == list(range(16))


@contextlib.contextmanager
def flooded(predict):
    """Keep many calls waiting at all times. Gives the set of the answers so far."""
    answers, stop = set(), threading.Event()

    def flood():
        waiting = [predict.submit(0) for _ in range(50)]
        while waiting:
            answers.add(waiting.pop(0).result(PATIENCE))
            if not stop.is_set():
                waiting.append(predict.submit(0))

    with cf.ThreadPoolExecutor(1) as threads:
        flooding = threads.submit(flood)
        try:
            yield answers
        finally:
            stop.set()
            flooding.result()


def test_a_learner_gets_its_turn_in_a_flood_of_calls(pool, serve):
    model = per_worker(lambda: {"version": 0})
    with flooded(serve(pool, lambda batch: [model()["version"]], max_batch_size=1)) as answers:
        for version in range(4):
            eventually(lambda version=version: version in answers, f"an answer from version {version}")
            pool.run_all(lambda new: model().update(version=new), version + 1)
        assert list(pool.map(abs, range(-20, 0), timeout=PATIENCE)) == list(range(20, 0, -1))


def test_calls_get_their_turn_in_a_queue_of_tasks(solo, serve, gates):
    predict, first, last = serve(solo, identity), gates(), gates()
    predict(0)
    tasks = [solo.submit(first.hold), *(solo.submit(abs, k) for k in range(200)), solo.submit(last.hold)]
    first.wait_for()
    call = predict.submit(1)
    first.open()
    assert call.result(PATIENCE / 2) == 1
    last.open()
    cf.wait(tasks)


def test_no_batch_sees_half_an_update(pool, serve, gate):
    weights = per_worker(lambda: [0, 0])

    def update():
        weights()[0] = 1
        weights()[1] = gate.hold(1)

    predict = serve(pool, lambda batch: [sum(weights())] * len(batch))
    assert ask(predict, range(4)) == [0] * 4
    with cf.ThreadPoolExecutor(1) as learner:
        updating = learner.submit(pool.run_all, update)
        gate.wait_for(2)
        futures = [predict.submit(k) for k in range(4)]
        cf.wait(futures, timeout=0.2)
        gate.open()
        updating.result()
    assert outcomes(futures) == [2] * 4
