"""With no cluster to find, a pool starts one, and the last pool ends it."""

import os
import tempfile

import psutil
import pytest
import ray
import torch

from benchmarks import isolation
from gpupool.ray import RayGPUPoolExecutor
from tests.support import leaks
from tests.support.checks import check
from tests.support.gates import eventually

assert isolation.is_inside()
os.environ["RAY_TMPDIR"] = tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"])
os.environ["CUDA_VISIBLE_DEVICES"] = ""

first = RayGPUPoolExecutor()


@check
def with_no_gpu_the_default_is_a_cpu_worker_and_cuda_is_refused():
    assert len(ray.nodes()) == 1
    assert [worker.device for worker in first.stats()] == ["cpu"]
    with pytest.raises(ValueError, match="no GPU"):
        RayGPUPoolExecutor(devices="cuda")
    assert first.submit(abs, -1).result() == 1


@check
def the_last_pool_ends_the_cluster_and_results_outlive_it():
    second = RayGPUPoolExecutor()
    first.shutdown()
    result = second.submit(torch.ones, 1 << 20).result()
    started = [process.pid for process in psutil.Process().children(recursive=True)]
    second.shutdown()
    assert not ray.is_initialized()
    eventually(lambda: not any(map(leaks.is_alive, started)), "Ray's processes to end")
    assert result.add_(1).sum() == 2 << 20
