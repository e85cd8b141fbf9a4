"""What a pool reserves through Ray, and what it says when it cannot have it."""

import os

import pytest
import torch

from gpupool import current_worker
from tests.ray.nodes import CPUS, host_of, raylet_of
from tests.support.gates import eventually
from tests.support.tasks import LARGE


def free(resource):
    import ray

    return ray.available_resources().get(resource, 0)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"devices": [0]}, ["Ray chooses", "max_workers"]),
        ({"devices": "cuda:1"}, ["Ray chooses", "max_workers"]),
        ({"devices": ["cpu", "cpu"]}, ["Ray chooses"]),
        ({"devices": "free"}, ["one machine"]),
        ({"devices": "cuda", "gpus_per_worker": 2}, ["2 GPUs on one machine"]),
        ({"devices": 2}, ["max_workers"]),
        ({"max_workers": 2 * CPUS + 1}, [f"{2 * CPUS + 1} CPU workers", f"has {2 * CPUS}"]),
        ({"address": 2}, ["address", "max_workers"]),
        ({"address": "ray://127.0.0.1:10001"}, ["Ray Client", "auto"]),
    ],
    ids=str,
)
def test_a_request_that_can_never_be_met_is_refused_at_once(new_pool, arguments, named):
    with pytest.raises((ValueError, TypeError)) as caught:
        new_pool(**arguments)
    assert [word for word in named if word not in str(caught.value)] == []


@pytest.mark.smoke
def test_by_default_every_gpu_is_reserved_until_shutdown(new_pool, pretend_gpus, notices):
    with new_pool(None, devices=None, workers_per_device=2) as executor:
        pids, visible, threads = zip(
            *executor.run_all(lambda: (os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], torch.get_num_threads())),
            strict=True,
        )
        assert [worker.device for worker in executor.stats()] == ["cuda:0", "cuda:1"] * 2
        nodes = list(map(raylet_of, pids))
        assert nodes[0] == nodes[2] != nodes[1] == nodes[3]
        assert all(one and "," not in one for one in visible)
        assert threads[0] + threads[2] <= max(2, len(os.sched_getaffinity(0)))
        eventually(lambda: (free("GPU"), free("CPU")) == (0, 2 * CPUS), "the reservation to show")
        host = host_of(pids[0])
        executor.run_all(lambda: None)
        assert "libtorch" not in "".join(region.path for region in host.memory_maps())
    eventually(lambda: free("GPU") == 2, "the GPUs to be released")
    assert notices() == []


def test_a_gpu_that_another_has_taken_is_reported_and_then_used(new_pool, pretend_gpus, notices):
    first = new_pool(1, devices="cuda")
    first.submit(int).result()
    eventually(lambda: free("GPU") == 1, "one GPU to be reserved")
    second = new_pool(None, devices="cuda")
    (notice,) = eventually(lambda: notices("is waiting for a GPU", "has 2", "ray status"), "the report")
    assert list(second.map(abs, range(-9, 0))) == list(range(9, 0, -1))
    assert sorted(worker.state for worker in second.stats()) == ["idle", "waiting for room"]
    first.shutdown()
    assert second.run_all(lambda: current_worker().rank) == [0, 1]
    assert notices() == [notice]


def test_an_idle_pool_gives_its_gpu_back(new_pool, pretend_gpus):
    executor = new_pool(1, devices="cuda", idle_timeout=0.1)
    result = executor.submit(torch.ones, LARGE).result()
    eventually(lambda: free("GPU") == 2 and executor.stats()[0].state == "dormant", "the GPU to be released")
    assert executor.submit(torch.sum, result).result() == LARGE


def test_workers_get_their_own_gpus_though_ray_sets_no_variable(new_pool, pretend_gpus, nodes):
    node = nodes.add(
        {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}, num_gpus=4
    )
    try:
        with new_pool(None, devices="cuda", gpus_per_worker=2) as executor:
            pairs = [visible.split(",") for visible in executor.run_all(os.getenv, "CUDA_VISIBLE_DEVICES")]
            assert [worker.device for worker in executor.stats()] == ["cuda:0,1", "cuda:2,3"]
        assert len(pairs[0]) == 2 and sorted(pairs[0] + pairs[1]) == list("4567")
    finally:
        nodes.kill(node)
    eventually(lambda: free("GPU") == 2, "the node to be gone")


def test_a_pool_that_never_had_room_shuts_down_at_once(new_pool, pretend_gpus, shut_down_without_room):
    import ray

    @ray.remote(num_gpus=1, num_cpus=0)
    class Occupant:
        pass

    occupants = [Occupant.remote() for _ in range(2)]
    ray.get([occupant.__ray_ready__.remote() for occupant in occupants])
    executor = new_pool(1, devices="cuda")
    future = executor.submit(int)
    shut_down_without_room(executor, cancel_futures=True)
    assert future.cancelled()
    for occupant in occupants:
        ray.kill(occupant)


def test_a_node_with_another_version_breaks_the_pool_and_says_so(new_pool, monkeypatch):
    from gpupool import BrokenPoolError
    from gpupool._ray import wire

    monkeypatch.setattr(wire, "PROTOCOL", -1)
    with pytest.raises(BrokenPoolError, match="version") as caught:
        new_pool().submit(int).result()
    assert "another version of gpupool" in str(caught.value.__cause__)


@pytest.mark.gpu
def test_workers_compute_on_the_gpus_that_ray_gives_them(new_pool):
    def task(x):
        return x.device.type, torch.cuda.device_count(), x * 2

    inputs = [torch.full((LARGE * size,), float(size)) for size in (1, 20) * 10]
    for x, (device, count, got) in zip(inputs, new_pool(None, devices=None).map(task, inputs), strict=True):
        assert (device, count, got.device.type) == ("cuda", 1, "cpu")
        assert torch.equal(got, x * 2)
    assert not torch.cuda.is_initialized()
