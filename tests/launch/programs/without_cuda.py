"""A caller that leaves CUDA to its workers, and so may still change `CUDA_VISIBLE_DEVICES`."""

import ctypes
import os
import types
from unittest import mock

import pytest
import torch

from gpupool import GPUPoolExecutor, current_worker
from tests.support.checks import check
from tests.support.gates import Gate
from tests.support.tasks import LARGE, on_every_worker

CUDA_ERROR_NOT_INITIALIZED = 3


def describe():
    worker = current_worker()
    on_gpu = worker.device.type == "cuda"
    return types.SimpleNamespace(
        rank=worker.rank,
        world_size=worker.world_size,
        index=worker.gpu_index,
        sees=torch.cuda.device_count() if on_gpu else None,
        uuid=str(torch.cuda.get_device_properties(0).uuid) if on_gpu else None,
        total=torch.ones(3, device=worker.device).sum().item(),
    )


def first_worker(**options):
    with GPUPoolExecutor(**options) as executor:
        return executor.submit(describe).result()


def visible(value):
    return mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=value)


with GPUPoolExecutor() as default:
    gpus = on_every_worker(default, default.submit(describe).result().world_size, Gate("default"), describe)
    gpus.sort(key=lambda worker: worker.rank)
    results = default.submit(lambda x: (x.is_cuda, x + 1, torch.nn.Linear(2, 2).cuda()), torch.ones(LARGE)).result()


@check
def the_default_is_one_worker_on_each_gpu_that_sees_only_its_own():
    assert [(gpu.index, gpu.sees, gpu.total) for gpu in gpus] == [(k, 1, 3) for k in range(len(gpus))]
    assert len({gpu.uuid for gpu in gpus}) == len(gpus)


@check
def results_computed_on_the_gpu_arrive_on_the_cpu():
    was_on_gpu, tensor, model = results
    assert (was_on_gpu, tensor.is_cuda, model.weight.is_cuda) == (True, False, False)
    assert tensor.sum() == 2 * LARGE


@check
def workers_are_assigned_round_robin_to_every_spelling_of_a_device():
    with GPUPoolExecutor(5, devices=[0, "cpu", "cuda:0", torch.device("cuda", 0)]) as executor:
        workers = sorted(on_every_worker(executor, 5, Gate("dealt"), describe), key=lambda w: w.rank)
    assert [worker.index for worker in workers] == [0, None, 0, 0, 0]
    assert {worker.uuid for worker in workers} == {gpus[0].uuid, None}


@check
def an_index_past_the_last_gpu_is_refused():
    with pytest.raises(ValueError, match=str(len(gpus))):
        GPUPoolExecutor(devices=[len(gpus)])


@check
def visible_devices_may_be_uuids():
    with visible(",".join(f"GPU-{gpu.uuid}" for gpu in reversed(gpus))):
        worker = first_worker(devices=[0])
    assert (worker.index, worker.uuid) == (0, gpus[-1].uuid)


@check
def visible_devices_may_be_indices_and_end_at_an_invalid_one():
    last = os.environ.get("CUDA_VISIBLE_DEVICES", str(len(gpus) - 1)).split(",")[-1]
    with visible(f"{last},-1"):
        worker = first_worker(devices="cuda")
    assert (worker.index, worker.world_size, worker.uuid) == (0, 1, gpus[-1].uuid)


@check
def hiding_every_gpu_leaves_one_cpu_worker():
    with visible(""):
        worker = first_worker()
        with pytest.raises(ValueError, match="cpu"):
            GPUPoolExecutor(devices="cuda")
    assert (worker.index, worker.uuid, worker.world_size) == (None, None, 1)


@check
def the_driver_was_never_initialised():
    count = ctypes.c_int()
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) == CUDA_ERROR_NOT_INITIALIZED
    assert torch.cuda.device_count() == len(gpus)


@check
def asking_for_a_gpus_name_costs_no_context_and_no_index():
    assert torch.cuda.get_device_name(0)
    with GPUPoolExecutor(1) as executor:
        (entry,) = executor.map(os.getenv, ["CUDA_VISIBLE_DEVICES"])
    assert entry == os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    assert not torch._C._cuda_hasPrimaryContext(0)
