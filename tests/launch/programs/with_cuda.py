"""A caller that used CUDA before it made a pool, and passes CUDA tensors to it."""

import os
import types
from unittest import mock

import torch

from gpupool import GPUPoolExecutor
from tests.support.checks import check
from tests.support.tasks import LARGE, SMALL, identity

X = torch.arange(4.0, device="cuda")
executor = GPUPoolExecutor(devices=[0])


def uuid(index=0):
    return str(torch.cuda.get_device_properties(index).uuid)


@check
def a_cuda_argument_lands_on_the_gpu_and_is_a_copy():
    for size in (SMALL, LARGE):
        x = torch.zeros(size, 2, device="cuda").T
        on_gpu, got = executor.submit(lambda x: (x.is_cuda, x.add_(1)), x).result()
        assert (on_gpu, got.is_cuda, got.stride(), got.sum().item()) == (True, False, (1, 2), 2 * size)
        assert not x.any()


@check
def a_captured_cuda_tensor_goes_to_the_workers_gpu():
    holder = types.SimpleNamespace(cuda=X + 1, cpu=torch.ones(1))
    future = executor.submit(lambda h: (X.is_cuda, h.cuda.is_cuda, h.cpu.is_cuda, (X + h.cuda).tolist()), holder)
    assert future.result() == (True, True, False, [1, 3, 5, 7])


@check
def cuda_views_still_alias():
    future = executor.submit(lambda whole, view: (view.zero_(), whole)[1], X, X[2:])
    assert future.result().tolist() == [0, 1, 0, 0]


@check
def a_cuda_model_maps_over_cuda_rows_and_stays_where_it_is():
    model, batches = torch.nn.Linear(4, 2).cuda(), torch.rand(3, 5, 4, device="cuda")
    results = torch.stack(list(executor.map(model, batches)))
    torch.testing.assert_close(results, model(batches).detach().cpu())


@check
def an_argument_still_being_computed_is_waited_for():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(LARGE, device="cuda")
        torch.cuda._sleep(100_000_000)
        future = executor.submit(identity, x.add_(1))
        x.add_(1)
    assert future.result().unique().tolist() == [1]


@check
def cuda_autocast_travels():
    x = torch.ones(2, 2)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        inside = executor.submit(torch.mm, x, x)
    outside = executor.submit(torch.mm, x, x)
    assert (inside.result().dtype, outside.result().dtype) == (torch.bfloat16, torch.float32)


@check
def a_cpu_worker_gets_cuda_tensors_on_the_cpu():
    with GPUPoolExecutor(devices="cpu") as cpu:
        future = cpu.submit(lambda x: (x.is_cuda, X.is_cuda, (x + X).tolist()), X + 1)
    assert future.result() == (False, False, [1, 3, 5, 7])


@check
def an_index_keeps_its_meaning_when_the_variable_changes_too_late():
    last = torch.cuda.device_count() - 1
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""), GPUPoolExecutor(devices=[last]) as late:
        future = late.submit(uuid)
    assert future.result() == uuid(last)


executor.shutdown()
