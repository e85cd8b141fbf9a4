"""What only a GPU shows of `run_all`. Its other tests also use one where there is one."""

import pytest
import torch
import torch.distributed as dist

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(60)]


def test_a_worker_with_a_gpu_of_its_own_gets_nccl_with_gloo_for_cpu_tensors_again_and_again(solo):
    def add_up(x):
        on_cpu = x.cpu()
        dist.all_reduce(x)
        dist.all_reduce(on_cpu)
        dist.barrier()
        return dist.get_backend(), x.item(), on_cpu.item()

    for number in range(2):
        results = solo.run_all(add_up, torch.tensor(number), process_group=True)
        assert results == [("cpu:gloo,cuda:nccl", number, number)]
