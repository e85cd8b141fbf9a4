"""A worker frees the cycles that its tasks leave, and gives back its device's cache when it is idle."""

import gc
import types
import weakref

import pytest
import torch

from gpupool._worker import garbage
from gpupool._worker.garbage import IDLE_SECONDS, Garbage
from tests.support import tasks
from tests.support.forms import FORKED
from tests.support.gates import eventually

MB = 1 << 20


class Bench:
    """A device, a clock and a collector that do as the test says."""

    def __init__(self):
        self.now = 100.0
        self.allocated = 0
        self.collections = 0
        self.releases = 0

    def allocated_memory(self):
        return self.allocated

    def release_cache(self):
        self.releases += 1

    def collect(self):
        self.collections += 1
        self.now += 0.5
        self.allocated = 0


@pytest.fixture
def bench(monkeypatch):
    bench = Bench()
    monkeypatch.setattr(garbage, "time", types.SimpleNamespace(perf_counter=lambda: bench.now))
    monkeypatch.setattr(garbage, "gc", types.SimpleNamespace(collect=bench.collect, isenabled=lambda: True))
    monkeypatch.setattr(garbage, "system", types.SimpleNamespace(private_memory=int))
    return bench


@pytest.mark.parametrize(("left_by_each", "collections"), [(0, 0), (1024 * MB, 20)])
def test_collecting_waits_for_growth_and_takes_a_tenth_of_the_time(bench, left_by_each, collections):
    keeper = Garbage(bench)
    while bench.now < 200:
        bench.now += 0.01
        bench.allocated += left_by_each
        if bench.now > keeper.next_look:
            keeper.collect_if_grown()
    assert bench.collections == collections


def test_the_cache_goes_once_after_a_long_pause_and_never_in_a_short_one(bench):
    keeper = Garbage(bench)
    for work_done in range(1, 5):
        due = keeper.while_idle(bench.now, work_done)
        assert due == bench.now + IDLE_SECONDS
        bench.now = due - 0.1
        assert (keeper.while_idle(bench.now, work_done), bench.releases) == (due, 0)
    assert [keeper.while_idle(due + later, work_done) for later in (0, 1000)] == [None, None]
    assert (bench.collections, bench.releases) == (1, 1)


def leave_a_cycle(megabytes, device, gate):
    run = types.SimpleNamespace(weights=torch.ones(megabytes * MB, dtype=torch.uint8, device=device))
    run.trainer = run
    weakref.finalize(run.weights, gate.arrive)
    gc.collect()  # it is old by the end of a real run


def be_patient():
    garbage.IDLE_SECONDS = 1000.0
    gc.set_threshold(0)


def be_impatient():
    garbage.IDLE_SECONDS = 0.05
    gc.set_threshold(0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_large_cycle_is_collected_between_tasks(new_pool, gate, device):
    if device == "cpu" and not FORKED:
        pytest.skip("only Linux tells how much memory is in use")
    executor = new_pool(devices="cpu" if device == "cpu" else None, initializer=be_patient)
    executor.submit(leave_a_cycle, 100, device, gate).result()
    eventually(lambda: executor.submit(gate.arrivals).result(), patience=20)


@pytest.mark.also_portable
def test_an_idle_worker_collects_a_small_cycle(new_pool, gate):
    new_pool(initializer=be_impatient).submit(leave_a_cycle, 1, "cpu", gate).result()
    eventually(gate.arrivals, patience=20)


@pytest.mark.gpu
def test_an_idle_worker_gives_its_cache_back_and_a_graph_still_replays(new_pool, gate):
    def task():
        source = torch.ones(4, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = source * 2
        tasks.kept().update(graph=graph, source=source, doubled=doubled)
        torch.empty(1024 * MB, dtype=torch.uint8, device="cuda")
        empty_cache = torch.cuda.empty_cache
        torch.cuda.empty_cache = lambda: (empty_cache(), gate.arrive())
        return torch.cuda.memory_reserved()

    def replay():
        kept = tasks.kept()
        kept["source"].fill_(3)
        kept["graph"].replay()
        return kept["doubled"].tolist(), torch.cuda.memory_reserved()

    executor = new_pool(devices=None, initializer=be_impatient)
    before = executor.submit(task).result()
    gate.wait_for()
    doubled, after = executor.submit(replay).result()
    assert doubled == [6] * 4
    assert after < 256 * MB < 1024 * MB <= before
