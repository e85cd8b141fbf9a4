"""`stats` and `trace` on a real GPU."""

import pytest
import torch

from tests.features.stats.test_stats import everywhere, lanes
from tests.support.tasks import kept

pytestmark = pytest.mark.gpu

# 64 MiB of float32.
HUGE = 2**24
# At least 10 ms on any GPU, in the clock cycles that `torch.cuda._sleep` counts.
A_WHILE = 40_000_000


def slow_increment(x):
    torch.cuda._sleep(A_WHILE)
    return x + 1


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
