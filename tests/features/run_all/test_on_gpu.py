"""What only a GPU shows of `run_all`. Its other tests also use one where there is one."""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.gpu


def test_a_worker_with_a_gpu_of_its_own_gets_nccl_again_and_again(solo):
    def add_up(x):
        dist.all_reduce(x)
        return dist.get_backend(), x.item()

    for number in range(2):
        assert solo.run_all(add_up, torch.tensor(number), process_group=True) == [("nccl", number)]
