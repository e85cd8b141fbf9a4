"""Long jobs on a real GPU."""

import json

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from gpupool import _doctor, current_worker
from tests.support.gates import eventually
from tests.support.tasks import kept

pytestmark = pytest.mark.gpu

# 64 MiB of float32.
HUGE = 2**24


def test_the_doctor_tries_each_gpu_and_leaves_cuda_alone(monkeypatch, capsys):
    # No GPU is ever wholly free, so each is reported, whatever else runs on it.
    monkeypatch.setattr(_doctor, "_LEAST_FREE_SHARE", 1)
    was_initialised = torch.cuda.is_initialized()
    assert _doctor.main(["--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert ["nearly full" in problem["what"] for problem in report["problems"]] == [True] * len(report["devices"])
    for index, gpu in enumerate(report["devices"]):
        assert gpu["device"] == f"cuda:{index}" and gpu["works"] and gpu["name"]
        assert 0 < gpu["free_memory"] < gpu["total_memory"] and gpu["copy_rate"] > 0
    assert torch.cuda.is_initialized() == was_initialised


def test_a_dataloader_forks_inside_a_task_over_a_dataset_passed_to_it(solo):
    def task(dataset):
        total = torch.zeros((), dtype=torch.float64, device="cuda")
        loader = DataLoader(dataset, 32, num_workers=2, multiprocessing_context="fork", pin_memory=True, timeout=30)
        for (rows,) in loader:
            total += rows.cuda(non_blocking=True).sum(dtype=torch.float64)
        return dataset.tensors[0].device.type, total.item()

    # First, so that the dataset travels through memory that the worker has page-locked.
    for _ in range(2):
        solo.submit(torch.neg, torch.ones(HUGE)).result()
    for value in (1, 2):
        dataset = TensorDataset(torch.full((1024, HUGE // 1024), float(value)))
        assert solo.submit(task, dataset).result() == ("cpu", value * HUGE)
        assert solo.submit(torch.neg, dataset.tensors[0]).result().eq(-value).all()


def test_a_gpu_that_another_process_has_filled_does_not_swallow_the_queue(new_pool, gate, notices):
    def take(share):
        return torch.empty(int(share * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")

    def task(i):
        if current_worker().gpu_index is None:
            return gate.hold(i)
        take(0.5)
        return i

    # Full for these tasks, yet with room for the tests that run beside this one.
    neighbour, executor = new_pool(devices=[0]), new_pool(2, devices=[0, "cpu"])
    neighbour.submit(lambda: kept().update(hoard=take(0.51))).result()
    executor.run_all(int)
    results = executor.map(task, range(200), return_exceptions=True)
    eventually(lambda: notices("cuda:0", "memory"), "the warning", patience=20)
    gate.open()
    lost = [result for i, result in enumerate(results) if result != i]
    neighbour.shutdown()
    assert 2 <= len(lost) <= 10 and all(isinstance(error, torch.OutOfMemoryError) for error in lost)
