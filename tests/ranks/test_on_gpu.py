"""NCCL between two ranks. Where there is one GPU they share it, and NCCL takes them for two machines."""

import ipaddress
import os

import psutil
import pytest
import torch
import torch.distributed as dist

from gpupool import TaskInterruptedError, WorkerCrashedError
from tests.ranks.tasks import join, rank
from tests.support.tasks import LARGE

SECONDS = 40
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(2 * SECONDS)]


@pytest.fixture
def pair(pool):
    return pool.options(ranks=2, task_timeout=SECONDS)


def connect():
    """Returns a tensor that has been through a first collective, which is when NCCL connects."""
    join("nccl")
    dist.all_reduce(total := torch.full((LARGE,), rank() + 1.0, device="cuda"))
    torch.cuda.synchronize()
    return total


def test_an_argument_goes_through_nccl_and_comes_back_and_nccl_listens_on_loopback(pair):
    def task(x):
        assert x.device == torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        join("nccl")
        dist.all_reduce(x.mul_(rank() + 1))
        torch.cuda.synchronize()
        listening = [one.laddr.ip for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN]
        dist.destroy_process_group()
        return x, listening

    for total, listening in pair.submit(task, torch.ones(LARGE)).result():
        assert total.is_cpu and total.unique().tolist() == [3]
        assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)


def test_a_rank_that_raises_ends_one_that_waits_for_it_in_a_kernel(pair, pool, gate):
    def task():
        total = connect()
        if rank() == 1:
            gate.wait_for()
            raise KeyError("real")
        dist.all_reduce(total, async_op=True)
        gate.arrive()
        torch.cuda.synchronize()

    assert type(pair.submit(task).exception()) is KeyError
    assert pool.run_all(torch.sum, torch.ones(2)) == [2, 2]


def reduce_for_ever(gate):
    total = connect()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        return total[0].item()
    for step in range(10**9):
        dist.all_reduce(total)
        if step == 3 and rank() == 1:
            gate.arrive()
        torch.cuda.synchronize()


def test_a_rank_that_is_killed_in_a_collective_is_the_error(pair, gate):
    future = pair.submit(reduce_for_ever, gate)
    psutil.Process(*gate.wait_for()).kill()
    with pytest.raises(WorkerCrashedError, match=r"SIGKILL.*\(rank 1\)"):
        future.result()


def test_a_retry_after_that_has_a_new_nccl_group(pair, gate):
    future = pair.options(retries=1).submit(reduce_for_ever, gate)
    psutil.Process(*gate.wait_for()).kill()
    assert future.result() == [3, 3]


def test_an_interrupt_ends_ranks_that_are_in_collectives(pair, gate):
    future = pair.submit(reduce_for_ever, gate)
    gate.wait_for()
    assert future.interrupt(grace=0.5) and type(future.exception()) is TaskInterruptedError
