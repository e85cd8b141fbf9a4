"""Long jobs on a real GPU."""

import json

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from gpupool import _doctor, current_worker
from tests.jobs.tasks import stamp
from tests.jobs.test_stats import everywhere, lanes
from tests.support.gates import eventually
from tests.support.notices import notices  # noqa: F401
from tests.support.tasks import kept

pytestmark = pytest.mark.gpu

# 64 MiB of float32.
HUGE = 2**24
# At least 10 ms on any GPU, in the clock cycles that `torch.cuda._sleep` counts.
A_WHILE = 40_000_000


def slow_increment(x):
    torch.cuda._sleep(A_WHILE)
    return x + 1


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


def test_a_gpu_that_another_process_has_filled_does_not_swallow_the_queue(new_pool, gate, notices):  # noqa: F811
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


def test_stats_count_gpu_memory_and_the_time_of_kernels(new_pool):
    executor = new_pool(devices=[0])
    executor.submit(lambda: kept().update(held=torch.ones(HUGE, device="cuda"))).result()
    (before,) = executor.stats()
    list(executor.map(slow_increment, [torch.ones(HUGE)] * 5))
    (after,) = executor.stats()
    assert after.device == "cuda:0" and after.gpu_memory >= 4 * HUGE
    assert after.computing - before.computing >= 0.05 and after.copying > before.copying


def test_a_trace_shows_copies_overlapping_kernels(solo, tmp_path):
    def overlap(one, other):
        return max(one["ts"], other["ts"]) < min(one["ts"] + one["dur"], other["ts"] + other["dur"])

    inputs = [torch.ones(HUGE)] * 10
    list(solo.map(slow_increment, inputs))
    with solo.trace(tmp_path / "run.json"):
        list(solo.map(slow_increment, inputs))
    found = {name: everywhere(lane) for name, lane in lanes(tmp_path / "run.json").items()}
    assert len(found["compute"]) == 10 and all(event["dur"] >= 10_000 for event in found["compute"])
    for name in ("upload", "download"):
        assert any(overlap(copy, kernel) for copy in found[name] for kernel in found["compute"]), name


def test_a_checkpoint_stores_results_that_left_the_gpu_while_the_next_task_ran(solo, tmp_path):
    def task(x):
        return stamp(), x.is_cuda, x + 1

    inputs = [torch.full((HUGE // 8,), float(i)) for i in range(4)]
    first, second = (list(solo.map(task, inputs, checkpoint=tmp_path / "run")) for _ in range(2))
    for old, new, x in zip(first, second, inputs, strict=True):
        assert new[:2] == (old[0], True) and torch.equal(new[2], x + 1)
