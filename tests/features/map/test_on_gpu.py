"""`checkpoint=path` on a real GPU."""

import pytest
import torch

from tests.features.map.tasks import stamp

pytestmark = pytest.mark.gpu

# 64 MiB of float32.
HUGE = 2**24


def test_a_checkpoint_stores_results_that_left_the_gpu_while_the_next_task_ran(solo, tmp_path):
    def task(x):
        return stamp(), x.is_cuda, x + 1

    inputs = [torch.full((HUGE // 8,), float(i)) for i in range(4)]
    first, second = (list(solo.map(task, inputs, checkpoint=tmp_path / "run")) for _ in range(2))
    for old, new, x in zip(first, second, inputs, strict=True):
        assert new[:2] == (old[0], True) and torch.equal(new[2], x + 1)
