"""One rank's failure ends its group, and `interrupt`, `task_timeout` and `retries` cover all of it."""

import os
import signal
import sys

import psutil
import pytest
import torch

from gpupool import BrokenPoolError, TaskInterruptedError, TaskTimeoutError, WorkerCrashedError, report
from gpupool._pool.groups import driver, job
from tests.ranks.tasks import add_up, join, leave, needs_ranks, rank
from tests.support.faults import die
from tests.support.gates import eventually
from tests.support.tasks import throw

pytestmark = needs_ranks


def restarts():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


@pytest.mark.parametrize(
    ("failing", "failure", "error", "others_wait_in"),
    [
        (0, lambda: throw(KeyError("real")), KeyError, "python"),
        (1, lambda: throw(KeyError("real")), KeyError, "a collective"),
        (1, die, WorkerCrashedError, "a collective"),
    ],
)
def test_one_ranks_failure_is_the_error_and_ends_the_others(pool, gates, failing, failure, error, others_wait_in):
    def task():
        join()
        started.meet(2)
        if rank() == failing:
            failure()
        return add_up() if others_wait_in == "a collective" else never.hold()

    started, never = gates(), gates()
    raised = pool.options(ranks=2).submit(task).exception()
    assert type(raised) is error and f"rank {failing}" in f"{raised} {raised.__cause__}"
    eventually(lambda: not any(map(psutil.pid_exists, started.arrivals())), "the ranks to end")
    assert not never.was_given_up_on()


@pytest.mark.parametrize("effect", [add_up, os.abort], ids=["gloo raises", "NCCL's watchdog aborts"])
def test_a_peers_lost_connection_does_not_hide_a_cause_that_arrives_after_it(pool, gate, monkeypatch, effect):
    def task():
        add_up()
        if rank() == 1:
            leave()  # as a `finally` would
            gate.hold()
            raise KeyError("real")
        effect()

    settle = job.Job.settle
    monkeypatch.setattr(job.Job, "settle", lambda *args: (settle(*args), gate.open()))
    assert type(pool.options(ranks=2).submit(task).exception()) is KeyError


def test_a_lost_connection_is_the_error_if_no_cause_follows(pool, gate, monkeypatch):
    def task():
        add_up()
        return (leave(), gate.hold()) if rank() else add_up()

    monkeypatch.setattr(job, "SECONDS_FOR_THE_CAUSE", 0.01)
    with pytest.raises(RuntimeError, match="Connection"):
        pool.options(ranks=2).submit(task).result()
    assert not gate.was_given_up_on()


@pytest.mark.parametrize("failure", [die, lambda: throw(torch.OutOfMemoryError("CUDA out of memory"))])
def test_a_retry_runs_every_rank_again_in_a_new_group(pool, gate, failure):
    def task():
        gate.meet(2 * (restarts() + 1))
        if (rank(), restarts()) == (1, 0):
            failure()
        return (add_up(), restarts(), os.environ["TORCHELASTIC_MAX_RESTARTS"]) if restarts() else gate.hold()

    assert pool.options(ranks=2, retries=2).submit(task).result() == [(3, 1, "2")] * 2
    assert len(set(gate.arrivals())) == 4


def test_a_rank_that_exits_with_0_has_succeeded_and_one_that_exits_with_1_has_failed(pool):
    results = pool.options(ranks=2).map(
        lambda code: sys.exit(code) if rank() else "saved", [0, 1], return_exceptions=True
    )
    assert next(results) == ["saved", None] and next(results).code == 1


def test_each_ranks_log_says_why_it_ended_and_the_error_names_the_failed_ones(pool, gates, tmp_path):
    started, never = gates(), gates()
    view = pool.options(ranks=2, name="job", log_dir=tmp_path)
    error = view.submit(lambda: (started.meet(2), die() if rank() else never.hold())).exception()
    assert str(error).endswith(f"Its log is {tmp_path / 'job-rank1.log'}")
    assert "WorkerCrashedError" in (tmp_path / "job-rank1.log").read_text()
    assert "TaskInterruptedError" in (tmp_path / "job-rank0.log").read_text()


def test_a_tasks_own_exception_is_not_retried(pool, gate):
    future = pool.options(ranks=2, retries=1).submit(lambda: (gate.meet(2), 1 / rank()))
    assert type(future.exception()) is ZeroDivisionError and len(gate.arrivals()) == 2


def test_one_rank_that_overruns_times_the_group_out(pool, gate):
    future = pool.options(ranks=2, task_timeout=0.5, name="job").submit(lambda: rank() and gate.hold())
    with pytest.raises(TaskTimeoutError, match=r"job \(rank 1\) ran for more than task_timeout=0\.5"):
        future.result()


@pytest.mark.parametrize("whose", ["future", "pool"])
def test_an_interrupt_reaches_every_rank_and_is_not_retried(pool, gates, whose):
    def task():
        try:
            running.hold()
        finally:
            cleaned_up.arrive()

    running, cleaned_up = gates(), gates()
    future = pool.options(ranks=2, retries=1).submit(task)
    running.wait_for(2)
    future.interrupt(grace=30) if whose == "future" else pool.interrupt()
    assert type(future.exception()) is TaskInterruptedError
    assert sorted(cleaned_up.wait_for(2)) == sorted(running.arrivals())
    assert not future.interrupt()


def test_a_rank_that_stops_at_once_does_not_cut_short_the_grace_of_one_that_saves(pool, gates, monkeypatch):
    def task():
        try:
            running.hold()
        finally:
            if rank() == 0:
                report(is_saved=saving.hold(True))

    running, saving = gates(), gates()
    monkeypatch.setattr(driver, "INTERRUPT_GRACE", 0.0)
    future = pool.options(ranks=2).submit(task)
    running.wait_for(2)
    future.interrupt(grace=60)
    eventually(lambda: sum(worker.state == "running" for worker in pool.stats()) < 2, "rank 1 to stop")
    pool.stats()  # a turn of the supervisor later
    saving.open()
    assert list(future.reports()) == [{"is_saved": True}] and type(future.exception()) is TaskInterruptedError


def test_an_interrupt_kills_a_rank_that_is_deaf_to_it_and_spares_another_group(new_pool, gates):
    def deaf():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        stuck.hold()

    stuck, other, executor = gates(), gates(), new_pool(4)
    future, spared = executor.options(ranks=2).submit(deaf), executor.options(ranks=2).submit(other.hold, 1)
    stuck.wait_for(2), other.wait_for(2)
    assert future.interrupt(grace=0) and type(future.exception()) is TaskInterruptedError
    other.open()
    assert spared.result() == [1, 1]


def test_killing_the_workers_ends_a_running_group_and_cancels_a_waiting_one(new_pool, gate):
    executor = new_pool(2, retries=1)
    running, waiting = (executor.options(ranks=2).submit(gate.hold) for _ in range(2))
    gate.wait_for(2)
    executor.kill_workers()
    assert isinstance(running.exception(), BrokenPoolError) and waiting.cancelled()
