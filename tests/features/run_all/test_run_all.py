"""`run_all`: once on every worker, with or without a process group."""

import ipaddress
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

from gpupool import GPUPoolError, TaskInterruptedError, WorkerCrashedError, current_worker
from tests.support import leaks
from tests.support.faults import die
from tests.support.forms import SLOWNESS, WINDOWS
from tests.support.skips import not_on_windows
from tests.support.tasks import LARGE, SMALL, throw

pytestmark = pytest.mark.contract

VARIABLES = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"]


def rank():
    return current_worker().rank


def add_up(value=1):
    total = torch.tensor(value * (dist.get_rank() + 1), device=current_worker().device)
    dist.all_reduce(total)
    return total.item()


@pytest.fixture(scope="module")
def refusal(pool):
    """Why this build of torch makes no process group, if it makes none."""
    try:
        pool.run_all(rank, process_group=True)
    except GPUPoolError as error:
        if not WINDOWS or "unsupported gloo device" not in str(error):
            raise
        return str(error)


@pytest.fixture
def gloo(refusal):
    if refusal:
        pytest.skip(f"torch {torch.__version__} for Windows was built with no transport for gloo")


needs_gloo = pytest.mark.usefixtures("gloo")


def test_a_torch_with_no_transport_for_gloo_is_named_as_the_cause(pool, refusal):
    if not refusal:
        pytest.skip("this torch makes process groups")
    assert torch.__version__ in refusal and "2.7.1" in refusal
    assert pool.run_all(lambda: (rank(), dist.is_initialized(), os.getenv("RANK"))) == [
        (r, False, None) for r in (0, 1)
    ]


def test_it_runs_once_on_every_worker_and_returns_a_list_by_rank(new_pool, gate):
    results = new_pool(3).run_all(lambda word: (gate.arrive(), word, rank(), dist.is_initialized())[1:], "hi")
    assert results == [("hi", number, False) for number in range(3)]
    assert len(gate.arrivals()) == len(set(gate.arrivals())) == 3


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_each_rank_has_its_own_copy_of_the_arguments_on_its_device(pool, gate, size):
    def task(x):
        x.add_(rank() + 1)
        gate.meet(2)
        return x.device == current_worker().device, x.unique().tolist()

    assert pool.run_all(task, x := torch.zeros(size)) == [(True, [1]), (True, [2])]
    assert not x.any()


def test_a_busy_worker_is_waited_for_and_no_other_takes_its_turn(pool, gates):
    busy, started = gates(), gates()
    pool.submit(busy.hold)
    busy.wait_for()
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(pool.run_all, lambda: (started.arrive(), rank())[1])
        started.wait_for()
        assert [pool.submit(int).result() for _ in range(5)] == [0] * 5 and not call.done()
        busy.open()
        assert call.result() == [0, 1]


@needs_gloo
def test_it_reaches_replacement_workers(new_pool):
    executor = new_pool(2, max_tasks_per_child=1)
    assert [executor.run_all(add_up, process_group=True) for _ in range(2)] == [[3, 3]] * 2


@pytest.mark.parametrize("process_group", [False, True])
def test_a_rank_out_of_service_is_an_error(new_pool, notices, process_group):
    executor = new_pool(2, initializer=lambda: rank() == 1 and throw(OSError("no licence")))
    for _ in range(2):
        with pytest.raises(GPUPoolError):
            executor.run_all(rank, process_group=process_group)
    assert executor.submit(rank).result() == 0


@needs_gloo
def test_after_shutdown_it_is_refused(new_pool):
    with new_pool() as executor:
        assert executor.run_all(add_up, process_group=True) == [1]
    with pytest.raises(RuntimeError, match="shutdown"):
        executor.run_all(rank)


@pytest.mark.smoke
@needs_gloo
def test_a_group_has_the_variables_of_a_worker_that_sees_one_gpu_and_ends_with_the_call(pool):
    def state():
        return dist.is_initialized(), dict(os.environ)

    def inside():
        return [int(os.environ[name]) for name in VARIABLES], dist.get_rank(), dist.get_backend()

    gpus = pool.run_all(lambda: current_worker().gpu_index)
    backend, before = "cpu:gloo,cuda:nccl" if len(set(gpus)) == 2 else "gloo", pool.run_all(state)
    assert pool.run_all(inside, process_group=True) == [([r, 2, 0, 1, r], r, backend) for r in range(2)]
    assert pool.run_all(state) == before


@needs_gloo
def test_groups_can_be_made_again_and_again_and_leave_nothing_open(pool):
    pool.run_all(add_up, process_group=True)
    before = pool.run_all(leaks.count_open)
    assert [pool.run_all(add_up, i, process_group=True) for i in range(6)] == [[3 * i] * 2 for i in range(6)]
    assert all(now < then + 6 for now, then in zip(pool.run_all(leaks.count_open), before, strict=True))


@pytest.mark.parametrize("who_destroys", ["the pool", "the task"])
@needs_gloo
def test_fifty_groups_in_a_row_all_end(pool, who_destroys):
    """Up to torch 2.7, destroying a group deadlocks now and then if gloo's threads still hold a tensor."""

    def task():
        dist.all_reduce(torch.ones(4), group=dist.new_group() if who_destroys == "the pool" else None)
        dist.all_reduce(torch.ones(4))
        if who_destroys == "the task":
            dist.destroy_process_group()
        return rank()

    assert [pool.run_all(task, process_group=True) for _ in range(25)] == [[0, 1]] * 25


@needs_gloo
def test_a_task_may_destroy_the_group_itself_as_scripts_do(pool):
    for _ in range(2):
        assert pool.run_all(lambda: (add_up(), dist.destroy_process_group())[0], process_group=True) == [3, 3]


@needs_gloo
def test_groups_from_several_threads_do_not_mix(pool):
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda i: pool.run_all(add_up, i, process_group=True), range(6))
    assert list(results) == [[3 * i] * 2 for i in range(6)]


@pytest.mark.not_on_ray("a group that spans nodes listens on the cluster's network")
@not_on_windows("there, gloo listens on the address of the machine's name")
def test_a_group_listens_on_this_machine_only(pool):
    def listening(caller):
        add_up()
        sockets = [one for pid in (caller, os.getpid()) for one in psutil.Process(pid).net_connections()]
        return [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN]

    for addresses in pool.run_all(listening, os.getpid(), process_group=True):
        assert addresses and all(ipaddress.ip_address(one.removeprefix("::ffff:")).is_loopback for one in addresses)


@pytest.mark.parametrize(
    ("failing", "failure", "error", "others_wait_in"),
    [
        (0, lambda: throw(KeyError("real")), KeyError, "a collective"),
        (1, lambda: throw(KeyError("real")), KeyError, "a collective"),
        (1, die, WorkerCrashedError, "a collective"),
        (1, lambda: throw(KeyError("real")), KeyError, "python"),
    ],
)
@needs_gloo
def test_one_ranks_failure_is_the_callers_error_and_releases_the_others(
    new_pool, gates, failing, failure, error, others_wait_in
):
    def task():
        started.meet(3)
        if rank() == failing:
            failure()
        return add_up() if others_wait_in == "a collective" else never.hold()

    executor, started, never = new_pool(3), gates(), gates()
    with ThreadPoolExecutor(1) as thread:
        assert type(thread.submit(executor.run_all, task, process_group=True).exception(20 * SLOWNESS)) is error
        assert thread.submit(executor.run_all, add_up, process_group=True).result(20 * SLOWNESS) == [6] * 3


def test_a_failure_without_a_group_is_raised_too(pool):
    with pytest.raises(ZeroDivisionError):
        pool.run_all(lambda: 1 / (rank() - 1))
    assert pool.run_all(rank) == [0, 1]


@needs_gloo
def test_an_interrupt_ends_a_group_that_is_stuck(new_pool, gate):
    executor = new_pool(2)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(executor.run_all, lambda: add_up() if rank() else gate.hold(), process_group=True)
        gate.wait_for()
        executor.interrupt()
        assert isinstance(call.exception(20 * SLOWNESS), TaskInterruptedError)
    assert executor.run_all(add_up, process_group=True) == [3, 3]
