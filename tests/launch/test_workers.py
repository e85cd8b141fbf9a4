"""The constructor's arguments, and the workers that they give."""

import os
from collections import Counter

import psutil
import pytest
import torch

from gpupool import GPUPoolExecutor, current_worker
from tests.conftest import has_gpu
from tests.support.tasks import LARGE, kept, on_every_worker

pytestmark = pytest.mark.contract
chooses_devices = pytest.mark.not_on_ray("Ray chooses the devices, so a list of them is refused")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"max_workers": 0}, ["max_workers"]),
        ({"max_workers": -1}, ["max_workers"]),
        ({"max_workers": 1.5}, ["max_workers"]),
        ({"workers_per_device": 0}, ["workers_per_device"]),
        ({"max_workers": 2, "workers_per_device": 1}, ["max_workers", "workers_per_device"]),
        pytest.param({"devices": 2}, ["[2]", "max_workers=2"], marks=chooses_devices),
        ({"devices": "gpu"}, ["gpu", "cuda", "cpu"]),
        ({"devices": ["cpu", "tpu:0"]}, ["tpu:0", "cuda", "cpu"]),
        ({"devices": [torch.device("meta")]}, ["meta", "cuda", "cpu"]),
        ({"devices": []}, ["devices"]),
        ({"devices": [-1]}, ["-1"]),
        ({"devices": [1.5]}, ["1.5"]),
        ({"devices": [99]}, ["99"]),
        ({"devices": ["cuda:99"]}, ["99"]),
        ({"initializer": "setup"}, ["initializer"]),
        ({"max_tasks_per_child": 0}, ["max_tasks_per_child"]),
        ({"max_tasks_per_child": "2"}, ["max_tasks_per_child"]),
        ({"mp_context": None}, ["mp_context"]),
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_at_once(arguments, named):
    with pytest.raises((ValueError, TypeError)) as caught:
        GPUPoolExecutor(**arguments)
    assert [word for word in named if word not in str(caught.value)] == []


@pytest.mark.not_on_ray("a cluster has a CPU worker for each node")
def test_without_a_gpu_the_default_is_one_cpu_worker_and_cuda_is_refused():
    if has_gpu():
        pytest.skip("needs a machine without a GPU")
    with GPUPoolExecutor() as executor:
        worker = executor.submit(current_worker).result()
    assert (worker.device, worker.gpu_index, worker.world_size) == (torch.device("cpu"), None, 1)
    with pytest.raises(ValueError, match="cpu"):
        GPUPoolExecutor(devices="cuda")


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        pytest.param({"devices": "cpu"}, 1, marks=pytest.mark.not_on_ray("a cluster has a CPU worker for each node")),
        pytest.param({"devices": ["cpu", torch.device("cpu")]}, 2, marks=chooses_devices),
        pytest.param({"devices": ["cpu", "cpu"], "max_workers": 1}, 1, marks=chooses_devices),
        pytest.param({"devices": ["cpu", "cpu"], "max_workers": 3}, 3, marks=chooses_devices),
        pytest.param({"devices": ["cpu", "cpu"], "workers_per_device": 2}, 4, marks=chooses_devices),
    ],
    ids=str,
)
def test_workers_are_counted_and_ranked(gate, arguments, count):
    with GPUPoolExecutor(**arguments) as executor:
        workers = on_every_worker(executor, count, gate, current_worker)
    assert sorted(worker.rank for worker in workers) == list(range(count))
    assert {(w.device, w.gpu_index, w.world_size) for w in workers} == {(torch.device("cpu"), None, count)}


def test_the_caller_is_no_worker(pool):
    assert pool.submit(lambda: current_worker().device.type).result() == ("cuda" if has_gpu() else "cpu")
    assert current_worker() is None


@pytest.mark.not_on_ray("each node's workers split its cores, and these two nodes have the same ones")
def test_workers_split_the_cores(pool, gate):
    threads = on_every_worker(pool, 2, gate, lambda: torch.get_num_threads())
    assert sum(threads) <= max(2, len(psutil.Process().cpu_affinity()))


@pytest.mark.not_on_ray("workers take their node's environment")
def test_workers_take_the_environment_that_the_caller_has_now(pool, new_pool, monkeypatch):
    assert pool.submit(os.getenv, "A_LATE_SETTING").result() is None
    monkeypatch.setenv("A_LATE_SETTING", "seen")
    assert new_pool().submit(os.getenv, "A_LATE_SETTING").result() == "seen"


def test_the_initializer_runs_once_in_each_worker_before_its_tasks(new_pool, gates):
    def initializer(starts, weights):
        starts.arrive()
        kept().update(rank=current_worker().rank, weights=weights)

    def look():
        return kept()["rank"], int(kept()["weights"].sum())

    starts = gates()
    executor = new_pool(2, initializer=initializer, initargs=(starts, torch.ones(LARGE)))
    list(executor.map(torch.neg, torch.zeros(8, LARGE)))
    assert sorted(on_every_worker(executor, 2, gates(), look)) == [(0, LARGE), (1, LARGE)]
    assert len(starts.arrivals()) == 2


@pytest.mark.parametrize("how", ["submit", "map"])
def test_a_backlog_finishes_while_workers_retire(new_pool, gate, how):
    def task(x):
        return os.getpid(), current_worker().rank, x + 1

    inputs = [torch.full((LARGE,), float(i)) for i in range(10)]
    with new_pool(2, max_tasks_per_child=2, initializer=gate.arrive) as executor:
        results = executor.map(task, inputs) if how == "map" else [executor.submit(task, x) for x in inputs]
    pids, ranks, outputs = zip(*(r if how == "map" else r.result() for r in results), strict=True)
    assert all(torch.equal(got, x + 1) for got, x in zip(outputs, inputs, strict=True))
    assert max(Counter(pids).values()) == 2
    assert set(pids) <= set(gate.arrivals())
    assert set(ranks) <= {0, 1}


def test_pools_are_independent(pool, new_pool, gate):
    held = pool.submit(gate.hold, "held")
    with new_pool() as other:
        assert other.submit(os.getpid).result() not in gate.wait_for()
    gate.open()
    assert held.result() == "held"
