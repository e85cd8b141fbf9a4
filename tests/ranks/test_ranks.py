"""`options(ranks=n)`: what its processes are given, what comes back, and how it shares the pool."""

import ipaddress
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

from gpupool import GPUPoolError, current_worker, report
from tests.ranks.tasks import add_up, join, needs_ranks, rank
from tests.support.gates import eventually
from tests.support.tasks import LARGE, SMALL, throw

pytestmark = needs_ranks


@pytest.mark.also_portable
def test_the_task_makes_the_group_itself_and_its_result_is_a_list_by_rank(pool):
    def task(value):
        assert not dist.is_initialized()
        join()
        return dist.get_rank(), current_worker().rank, current_worker().world_size, add_up(value)

    assert pool.options(ranks=2).submit(task, value=10).result() == [(0, 0, 2, 30), (1, 1, 2, 30)]
    assert pool.options(ranks=1).submit(task, 10).result() == [(0, 0, 1, 10)]


def test_each_rank_is_a_new_process_that_has_run_the_initializer_and_no_later_task_sees_it(new_pool):
    def state():
        return os.getpid(), os.getenv("RANK"), os.getenv("SEEN_BY_INITIALIZER")

    executor = new_pool(2, initializer=lambda: os.environ.update(SEEN_BY_INITIALIZER=os.getenv("RANK", "none")))
    rounds = [executor.run_all(state), *executor.options(ranks=2).map(lambda _: state(), "ab"), executor.run_all(state)]
    assert len({pid for ranks in rounds for pid, _, _ in ranks}) == 8
    alone, together = [(None, "none")] * 2, [("0", "0"), ("1", "1")]
    assert [[one[1:] for one in ranks] for ranks in rounds] == [alone, together, together, alone]


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_each_rank_has_its_own_copy_of_the_arguments_on_its_device(pool, gate, size):
    def task(x):
        x.add_(rank() + 1)
        gate.meet(2)
        return x.device == current_worker().device, x

    results = pool.options(ranks=2).submit(task, x := torch.zeros(size)).result()
    assert [(is_there, y.device.type, y.unique().item()) for is_there, y in results] == [
        (True, "cpu", 1),
        (True, "cpu", 2),
    ]
    assert not x.any()


def test_a_map_runs_groups_side_by_side_and_they_do_not_mix(new_pool, gate):
    def task(value):
        gate.meet(4)
        return add_up(value)

    assert list(new_pool(4).options(ranks=2).map(task, range(5))) == [[3 * value] * 2 for value in range(5)]


def test_everything_listens_on_loopback_and_only_during_the_task(pool):
    def listening(pid):
        return {one.laddr for one in psutil.Process(pid).net_connections() if one.status == psutil.CONN_LISTEN}

    def task(caller):
        add_up()
        return listening(os.getpid()), listening(caller), int(os.environ["MASTER_PORT"])

    for own, callers, port in pool.options(ranks=2).submit(task, os.getpid()).result():
        assert own and ("127.0.0.1", port) in callers
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip, _ in own | callers)
    eventually(lambda: ("127.0.0.1", port) not in listening(os.getpid()), "the store to close")


def test_another_launchers_variables_do_not_reach_the_ranks(new_pool, monkeypatch):
    given = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7", "WORLD_SIZE": "9", "NODE_RANK": "3"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    seen = new_pool(2).options(ranks=2).submit(lambda: [os.getenv(name) for name in given]).result()
    assert seen == [[None, None, "7", "2", "0"]] * 2


def test_a_preloaded_lightning_is_told_its_rank(new_pool):
    pytest.importorskip("lightning_utilities")

    def task():
        from lightning_utilities.core.rank_zero import rank_zero_only

        return rank_zero_only.rank

    executor = new_pool(2, preload=["lightning_utilities.core.rank_zero"])
    assert executor.options(ranks=2).submit(task).result() == [0, 1]


def test_reports_come_from_every_rank_and_lines_carry_the_rank(pool, capsys):
    def task():
        report(rank=rank())
        print("hello")

    future = pool.options(ranks=2, name="job").submit(task)
    assert sorted(one["rank"] for one in future.reports()) == [0, 1]
    assert sorted(capsys.readouterr().out.splitlines()) == ["[job-rank0] hello", "[job-rank1] hello"]


def test_each_rank_has_a_log(pool, tmp_path):
    list(pool.options(ranks=2, name="job", log_dir=tmp_path).map(lambda word: print(word, rank()), ["a"]))
    logs = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert logs == {"job-0-rank0.log": "a 0\n", "job-0-rank1.log": "a 1\n"}


def test_a_checkpoint_keeps_results_for_each_number_of_ranks(pool, tmp_path, gate):
    def task(value):
        gate.arrive()
        return value + rank()

    def run(ranks):
        return list(pool.options(ranks=ranks).map(task, [10], checkpoint=tmp_path / "results.db"))

    assert [run(2), run(1), run(2)] == [[[10, 11]], [[10]], [[10, 11]]]
    assert len(gate.arrivals()) == 3


def test_a_group_waits_for_its_workers_and_later_tasks_wait_behind_it_unless_they_have_priority(pool, gates):
    busy, started = gates(), gates()
    pool.submit(busy.hold)
    busy.wait_for()
    group = pool.options(ranks=2).submit(started.meet, 2)
    later = pool.submit(lambda: len(started.arrivals()))
    assert pool.options(priority=1).submit(lambda: len(started.arrivals())).result() == 0
    assert not (group.running() or later.done())
    busy.open()
    assert len(set(group.result())) == later.result() == 2


def test_a_group_that_passes_a_run_all_does_not_keep_its_ranks_apart(pool, gates):
    busy, meeting = gates(), gates()
    pool.submit(busy.hold)
    busy.wait_for()
    with ThreadPoolExecutor(1) as thread:
        everywhere = thread.submit(pool.run_all, meeting.meet, 2)
        meeting.wait_for(1)
        group = pool.options(ranks=2, priority=1).submit(rank)
        urgent = pool.options(priority=1).submit(int)
        busy.open()
        assert len(everywhere.result()) == 2 and group.result() == [0, 1] and urgent.result() == 0


def test_a_group_can_be_cancelled_while_its_processes_start(new_pool, gates):
    starting, never = gates(), gates()
    executor = new_pool(2, initializer=lambda: "RANK" in os.environ and starting.hold())
    future = executor.options(ranks=2).submit(never.arrive)
    starting.wait_for(2)
    assert future.cancel()
    starting.open()
    assert executor.run_all(os.getenv, "RANK") == [None, None] and not never.arrivals()


def test_shutdown_waits_for_groups_and_cancels_only_those_that_wait(new_pool, gate):
    executor = new_pool(2)
    running, waiting = (executor.options(ranks=2).submit(gate.hold, 1) for _ in range(2))
    gate.wait_for(2)
    assert running.running() and not running.cancel()
    executor.shutdown(wait=False, cancel_futures=True)
    gate.open()
    assert running.result() == [1, 1] and waiting.cancelled()


@pytest.mark.parametrize(
    ("ranks", "error", "text"),
    [
        (3, ValueError, "ranks=3 needs 3 workers at once, and this pool has 2"),
        (0, ValueError, "ranks must be greater than 0"),
        (True, TypeError, "ranks must be an integer"),
    ],
)
def test_a_number_of_ranks_that_cannot_work_is_refused(pool, ranks, error, text):
    with pytest.raises(error, match=text):
        pool.options(ranks=ranks)


def test_chunks_are_refused_and_none_turns_ranks_off(pool):
    with pytest.raises(ValueError, match="ranks=2 gives each its own"):
        pool.options(ranks=2).map(abs, [1, 2], chunksize=2)
    assert pool.options(ranks=2).options(ranks=None).submit(abs, -1).result() == 1


def test_a_pool_that_has_shrunk_runs_the_groups_that_fit_and_fails_the_others(new_pool, notices):
    executor = new_pool(3, initializer=lambda: os.getenv("RANK") == "2" and throw(OSError("no licence")))
    with pytest.raises(GPUPoolError, match=r"the pool is down to 2\. Worker 2, on cpu, is out of service.*no licence"):
        executor.options(ranks=3).submit(rank).result()
    assert executor.options(ranks=2).submit(rank).result() == [0, 1]
