"""Worker modules and loaders that hold memory on the GPU."""

import importlib

import pytest
import torch

from gpupool import current_worker
from tests.support.gates import eventually
from tests.support.tasks import on_every_worker

pytestmark = pytest.mark.gpu

MODEL_BYTES = 2**28

LOADER = """
    import torch
    from gpupool import per_worker

    @per_worker
    def load():
        model = [torch.full((SIZE,), {}, dtype=torch.uint8, device="cuda")]
        model.append(model)
        return model

    def predict():
        return load()[0][-1].item()
"""


def test_a_module_that_calls_cuda_at_import_lands_on_each_workers_own_gpu(pool, new_module, gate):
    name = new_module("import torch\nWEIGHTS = torch.ones(4).cuda()").name

    def task():
        weights = importlib.import_module(name).WEIGHTS
        return weights.device == current_worker().device, torch.cuda.device_count(), weights.sum().item()

    assert on_every_worker(pool, 2, gate, task) == [(True, 1, 4)] * 2


def test_two_models_need_not_fit_and_clear_gives_the_memory_back(new_pool, cell):
    def leave_room_for_one():
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(1.5 * MODEL_BYTES / total)

    executor = new_pool(devices=[0], initializer=leave_room_for_one)
    for version in (1, 2):
        cell(LOADER.format(version), SIZE=MODEL_BYTES)
        assert executor.submit(cell.predict).result() == version
    second = executor.submit(lambda: torch.empty(MODEL_BYTES, dtype=torch.uint8, device="cuda").numel())
    assert isinstance(second.exception(), torch.OutOfMemoryError)
    cell.load.clear()
    eventually(lambda: executor.submit(torch.cuda.memory_reserved).result() < MODEL_BYTES, "the memory", patience=3)
