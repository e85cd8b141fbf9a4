"""A GPU worker that computes with a model on the CPU says so."""

import sys
import time

import pytest
import torch
from torch import nn

from gpupool import Stats, current_worker
from gpupool._features.stats.stats import WorkerStats
from gpupool._worker.cpu_models import CPUModelWatch
from tests.support.gates import eventually


class Calling(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.inner = nn.Linear(2, 2, device=device)

    def forward(self, call):
        return call()


class Bench:
    """A watch, with a GPU that is only a count."""

    def __init__(self):
        self.uses, self.reports = 1, []
        self.watch = CPUModelWatch(lambda: self.uses, lambda: True, lambda message: self.reports.append(message.name))

    def look(self, times, uses_gpu=False):
        for _ in range(times):
            self.uses += uses_gpu
            self.watch.look(sys._getframe)


def test_a_running_model_is_named_once_and_cleared_when_the_gpu_is_used():
    bench, model = Bench(), Calling()
    model(lambda: bench.look(3))
    assert bench.reports == []
    model(lambda: bench.look(9))
    assert bench.reports == ["Calling"]
    bench.look(2, uses_gpu=True)
    assert bench.reports == ["Calling", None]


def test_no_alarm_beside_a_gpu_in_use_or_for_a_model_that_is_elsewhere_or_is_only_being_loaded():
    bench, model = Bench(), Calling()
    bench.look(9)
    Calling("meta")(lambda: bench.look(9))
    model(lambda: bench.look(9, uses_gpu=True))
    bench.watch.search()
    assert bench.reports == []


def test_a_worker_that_never_used_its_gpu_finds_a_model_that_it_holds():
    bench, held = Bench(), Calling()
    bench.look(4)
    assert bench.watch.wants_search
    bench.watch.search()
    assert len(bench.reports) == 1, held


def test_the_verdict_names_the_model_instead_of_asking_for_gpus():
    worker = WorkerStats(0, "cuda:0", "idle", 1, 9, 0, 0, 0, 9.0, 0.0, 0.0, cpu_model="Encoder")
    assert all(words in Stats([worker]).verdict for words in ("Encoder", 'to_device="all"'))


class Encoder(nn.Linear):
    def encode(self, text):
        """It never calls the module, and moves its input to wherever it is."""
        time.sleep(0.05)
        return text.to(self.weight.device) @ self.weight


@pytest.mark.gpu
def test_a_captured_model_is_warned_of_once_and_stats_say_so_until_the_gpu_is_used(new_pool, notices):
    model, executor = Encoder(2, 2), new_pool(devices=[0])
    results = executor.map(lambda x: model.encode(x), torch.ones(1000, 2), buffersize=4)
    eventually(lambda: next(results) is not None and notices("Encoder", 'to_device="all"'))
    assert "Encoder" in executor.stats().verdict
    results.close()

    def is_cleared():
        executor.submit(lambda x: model.encode(x + 1), torch.ones(2)).result()
        return executor.stats()[0].cpu_model is None

    eventually(is_cleared)
    assert len(notices("Encoder")) == 1


@pytest.mark.gpu
def test_a_long_task_is_warned_of_while_it_runs_and_one_on_the_gpu_is_not(new_pool, notices, gate):
    def task():
        return Calling("cpu" if current_worker().rank else "cuda")(lambda: gate.hold(None))

    executor = new_pool(2, devices=[0])
    futures = [executor.submit(task) for _ in range(8)]
    eventually(lambda: notices("Calling"))
    assert [worker.cpu_model for worker in executor.stats()] == [None, "Calling"]
    gate.open()
    assert [future.result() for future in futures] == [None] * 8
