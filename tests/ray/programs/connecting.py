"""A script with no main guard that connects to a cluster, and then pulls its session from under its pools."""

import dataclasses
import os

import psutil
import pytest
import ray
import torch

from benchmarks import isolation
from gpupool import BrokenPoolError, WorkerCrashedError
from gpupool.ray import RayGPUPoolExecutor
from tests.support.checks import check
from tests.support.faults import wait_until_gone
from tests.support.gates import Gate

assert isolation.is_inside()
ADDRESS = os.environ["CLUSTER_UNDER_TEST"]
ERRORS = BrokenPoolError, WorkerCrashedError, ConnectionError
weights = torch.ones(100_000)


@dataclasses.dataclass
class Sample:
    total: float


def weigh():
    return Sample(weights.sum().item())


def connect(max_workers=1):
    return RayGPUPoolExecutor(ADDRESS, max_workers=max_workers, devices="cpu")


@check
def a_refused_pool_leaves_no_session():
    with pytest.raises(ValueError, match="CPU workers"):
        connect(1000)
    assert not ray.is_initialized()


@check
def it_connects_to_an_address_and_disconnects():
    with connect() as executor:
        assert len([node for node in ray.nodes() if node["Alive"]]) == 2
        assert executor.submit(weigh).result() == Sample(100_000)
        weights.numpy()[54_321] = 2
        assert executor.submit(weigh).result() == Sample(100_001)
    assert not ray.is_initialized()


@check
def a_shutdown_of_ray_fails_the_work_and_starts_no_cluster():
    gate = Gate("gate")
    with connect(2) as executor:
        pids = executor.run_all(os.getpid)
        executor.submit(weigh).result()
        held = executor.submit(gate.hold)
        gate.wait_for()
        results = executor.map(torch.neg, [weights] * 100_000)
        kept = [next(results) for _ in range(20)]
        ray.shutdown()
        assert isinstance(held.exception(30), ERRORS)
        assert "Ray" in str(held.exception())
        with pytest.raises(ERRORS, match="Ray"):
            list(results)
        with pytest.raises(ERRORS, match="Ray"):
            executor.submit(weigh).result(30)
    assert all(torch.equal(x, -weights) for x in kept)
    assert not ray.is_initialized()
    assert psutil.Process().children() == []
    wait_until_gone(*pids)


@check
def a_pool_neither_uses_nor_closes_a_later_session():
    with connect() as executor:
        executor.submit(weigh).result()
        ray.shutdown()
        ray.init(ADDRESS)
        with pytest.raises(ERRORS, match="Ray"):
            executor.submit(weigh).result(30)
    assert ray.get(ray.put(1)) == 1
