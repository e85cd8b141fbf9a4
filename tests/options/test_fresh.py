"""`fresh=True`: a new process for each task, whatever else the pool is doing."""

import itertools
import logging
import os
import random

import numpy as np
import psutil
import pytest
import torch

from gpupool import GPUPoolError, current_worker, per_worker
from gpupool._pool import shut_out
from tests.support.gates import eventually


def leave_traces(_=None):
    """Returns those that it found, its process, and what it draws."""
    found = os.environ.get("A_TRACE"), len(logging.getLogger("a run").handlers)
    draws = random.random(), np.random.rand(), torch.rand(1, device=current_worker().device).item()
    os.environ["A_TRACE"] = "left"
    logging.getLogger("a run").addHandler(logging.NullHandler())
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    return found, os.getpid(), draws


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.contract
def test_nothing_passes_to_a_fresh_task_or_from_it(solo):
    runs = [solo.submit(leave_traces).result(), *solo.options(fresh=True).map(leave_traces, range(2))]
    runs.append(solo.submit(leave_traces).result())
    found, pids, draws = zip(*runs, strict=True)
    assert set(found[1:]) == {(None, 0)}
    assert len(set(pids)) == 4 and len(set(itertools.chain(*draws))) == 12


def test_each_process_runs_the_initializer_and_none_outnumbers_the_workers(new_pool, gate):
    def count_workers(_):
        assert os.getpid() in gate.arrivals()
        return sum(map(is_alive, gate.arrivals()))

    pool = new_pool(2, initializer=gate.arrive)
    assert max(pool.options(fresh=True).map(count_workers, range(6))) <= 2
    eventually(lambda: [one.state for one in pool.stats()] == ["idle", "idle"])
    assert len(gate.arrivals()) == 6 + 2  # none was wasted, and the next two have started ahead


def test_fresh_tasks_run_side_by_side_on_workers_that_have_been_used(new_pool, gate):
    pool = new_pool(2)
    used = pool.run_all(os.getpid)
    assert len({*used, *pool.options(fresh=True).map(gate.meet, [2, 2])}) == 4


@pytest.mark.parametrize("failure", ["crash", "time-out", "out of memory"])
def test_a_retry_gets_a_new_process_too(new_pool, gate, failure):
    def fail_once():
        if gate.arrivals():
            return os.getpid()
        if failure == "time-out":
            gate.hold()
        gate.arrive()
        if failure == "crash":
            os._exit(1)
        raise torch.OutOfMemoryError

    view = new_pool().options(fresh=True, retries=1, task_timeout=0.5 if failure == "time-out" else None)
    assert view.submit(fail_once).result() not in gate.wait_for()


def test_a_per_worker_value_is_loaded_again_by_the_next_worker(new_pool):
    @per_worker
    def loaded():
        return os.getpid()

    pool = new_pool()
    assert len({one.submit(loaded).result() for one in (pool, pool.options(fresh=True), pool)}) == 3


def test_it_leaves_a_worker_with_an_open_stream_alone(new_pool):
    def pids():
        while True:
            yield os.getpid()

    pool = new_pool(2)
    with pool.stream(pids) as stream:
        streaming = next(stream)
        assert streaming not in [pid for _, pid, _ in pool.options(fresh=True).map(leave_traces, range(2))]
        assert set(itertools.islice(stream, 10)) == {streaming}


def test_it_waits_for_the_only_workers_stream_but_not_for_ever(new_pool, monkeypatch):
    pool = new_pool()
    stream = pool.stream(range, 20)
    assert next(stream) == 0
    waiting = pool.options(fresh=True).submit(os.getpid)
    used = pool.submit(os.getpid).result()  # it holds up no other task
    assert list(stream) == list(range(1, 20)) and waiting.result() != used

    monkeypatch.setattr(shut_out, "PATIENCE", 0.05)
    with pool.stream(range, 20) as stream:
        assert next(stream) == 0
        with pytest.raises(GPUPoolError, match="each has an open stream"):
            pool.options(fresh=True).submit(os.getpid).result()
        assert next(stream) == 1


@pytest.mark.parametrize("preprocess", [None, abs])
def test_a_map_batches_gives_way_and_loses_nothing(new_pool, preprocess):
    pool = new_pool()
    results = pool.map_batches(lambda batch: batch * 2, itertools.count(), batch_size=8, preprocess=preprocess)
    found, pids = [], set()
    for _ in range(2):
        found += itertools.islice(results, 500)
        pids.add(pool.options(fresh=True).submit(os.getpid).result())
    found += itertools.islice(results, 500)
    results.close()
    assert len(pids) == 2 and [int(one) for one in found] == list(range(0, 3000, 2))


def test_a_fresh_worker_answers_its_own_tasks_batched_calls_and_no_others(new_pool, gate):
    def mark(batch):
        os.environ["A_TRACE"] = "left"
        return torch.full_like(batch, os.getpid())

    def run(predict):
        found = os.environ.get("A_TRACE")
        gate.hold()
        return found, int(predict(torch.tensor(0))), os.getpid()

    pool = new_pool()
    predict = pool.batched(mark)
    first = int(predict(torch.tensor(0)))
    future = pool.options(fresh=True).submit(run, predict)
    gate.wait_for()
    meanwhile = predict.submit(torch.tensor(0))
    gate.open()
    found, answered_by, own = future.result()
    assert found is None and answered_by == own
    assert len({first, own, int(meanwhile.result())}) == 3


@pytest.mark.gpu
def test_gpu_memory_does_not_pass_between_fresh_tasks(solo):
    def keep_some(_):
        found = torch.cuda.memory_allocated()
        torch.kept_by_a_test = torch.ones(1 << 26, device="cuda")
        return found

    solo.submit(keep_some, 0).result()
    assert solo.submit(keep_some, 0).result() >= 1 << 28
    assert max(solo.options(fresh=True).map(keep_some, range(2))) < 1 << 28


def test_a_map_batches_that_is_closed_while_it_gives_way_holds_up_no_shutdown(new_pool, gate):
    pool = new_pool()
    results = pool.map_batches(lambda batch: gate.hold(batch) if batch[0] else batch, range(100), batch_size=1)
    next(results)
    gate.wait_for()
    future = pool.options(fresh=True).submit(abs, -1)
    eventually(lambda: [lane.is_leaving for lane in pool._pool.supervisor.workers[0].open_streams] == [True])
    pool.shutdown(wait=False)
    results.close()
    gate.open()
    pool.shutdown()
    assert future.result() == 1
