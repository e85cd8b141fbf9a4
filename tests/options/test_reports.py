"""`report` in a task, and `future.reports()`."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpupool import TaskInterruptedError, TransferError, WorkerCrashedError, current_worker, report
from tests.support.gates import eventually
from tests.support.skips import needs_fork, not_on_windows


@pytest.mark.contract
def test_every_reader_gets_them_all_from_the_first_as_they_come(solo, gate):
    def train():
        report(step=0)
        gate.hold()
        report(step=1, loss=0.5)

    future = solo.submit(train)
    early = future.reports()
    assert next(early) == {"step": 0} and not future.done()
    with ThreadPoolExecutor(2) as threads:
        others = [threads.submit(list, future.reports()) for _ in range(2)]
        gate.open()
        assert list(early) == [{"step": 1, "loss": 0.5}] and future.done()
    everything = [{"step": 0}, {"step": 1, "loss": 0.5}]
    assert [one.result() for one in others] == [everything] * 2 and list(future.reports()) == everything
    assert list(solo.submit(int).reports()) == []


def test_values_are_copied_at_the_call_and_tensors_arrive_on_the_cpu(solo):
    class Note:
        text = "by value"

    def train():
        weights = torch.ones(100_000, device=current_worker().device, requires_grad=True)
        data = weights.detach()
        report(loss=weights.sum(), nested={"weights": data}, note=Note())
        data.zero_()

    (values,) = solo.submit(train).reports()
    assert values["loss"].device.type == "cpu" and values["loss"] == 100_000 and not values["loss"].requires_grad
    assert torch.equal(values["nested"]["weights"], torch.ones(100_000)) and type(values["note"]) is Note


def test_a_value_that_cannot_be_sent_is_an_error_in_the_task(solo):
    future = solo.submit(lambda: report(lock=threading.Lock()))
    with pytest.raises(TransferError, match=r"cannot pickle the report.*lock"):
        future.result()


def test_only_a_reader_unpickles(solo):
    class Where:
        def __reduce__(self):
            return threading.get_ident, ()

    assert list(solo.submit(lambda: report(thread=Where())).reports()) == [{"thread": threading.get_ident()}]


def test_a_tasks_threads_may_report(solo):
    def train():
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda thread: [report(thread=thread, step=step) for step in range(200)], range(4)))

    reports = list(solo.submit(train).reports())
    for thread in range(4):
        assert [one["step"] for one in reports if one["thread"] == thread] == list(range(200))


@pytest.mark.also_windows
def test_a_stuck_caller_holds_up_no_task_and_a_crash_loses_no_report(new_pool, gates):
    begin, reported, stuck = gates(), gates(), gates()

    def train():
        begin.hold()
        for step in range(2000):
            report(step=step, filling=bytes(2000))
        reported.arrive()
        os._exit(1)

    pool = new_pool()
    future = pool.submit(train)
    begin.wait_for()
    pool._pool.supervisor.mailbox.post(stuck.hold)
    stuck.wait_for()
    begin.open()
    reported.wait_for()
    stuck.open()
    assert [one["step"] for one in future.reports()] == list(range(2000))
    assert isinstance(future.exception(), WorkerCrashedError)


@pytest.mark.contract
def test_a_retrys_reports_follow_those_of_the_run_that_failed(solo, gate):
    def train():
        report(run=len(gate.arrivals()))
        gate.arrive()
        if len(gate.arrivals()) == 1:
            os._exit(1)

    assert list(solo.options(retries=1).submit(train).reports()) == [{"run": 0}, {"run": 1}]


def test_they_end_when_the_task_is_cancelled_or_its_pool_interrupted(solo, gate):
    running, waiting = solo.submit(lambda: report(step=0) or gate.hold()), solo.submit(report, step=0)
    gate.wait_for()
    with ThreadPoolExecutor(2) as threads:
        readers = [threads.submit(list, one.reports()) for one in (running, waiting)]
        solo.interrupt()
        assert [one.result() for one in readers] == [[{"step": 0}], []]
    assert isinstance(running.exception(), TaskInterruptedError)


def test_without_a_future_nothing_is_even_copied(solo):
    def unsendable(_=None):
        report(lock=threading.Lock())
        return [1]

    assert unsendable() == next(solo.options(name="a").map(unsendable, [0])) == list(solo.stream(unsendable)) == [1]
    assert solo.run_all(lambda: report(step=0)) == [None]


def test_the_file_is_used_again_once_it_has_been_read(solo):
    for _ in range(3):
        assert len(list(solo.submit(report, filling=bytes(1 << 20)).reports())) == 1
    page = solo._pool.supervisor.workers[0].process.status_page
    assert page.reports_written - page.reports_top < 2 << 20


@needs_fork
def test_a_fork_of_the_task_reports_nothing(on_cpu):
    def train():
        if not (child := os.fork()):
            report(fork=True)
            os._exit(0)
        os.waitpid(child, 0)
        report(fork=False)

    assert list(on_cpu.submit(train).reports()) == [{"fork": False}]


@not_on_windows("a thread cannot be signalled there")
def test_ctrl_c_ends_the_wait_and_not_the_task(solo, gate):
    future = solo.submit(lambda: gate.hold() or report(step=0))

    def press_once_it_waits():
        eventually(lambda: future.report_log.readers)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), ThreadPoolExecutor(1) as thread:
        thread.submit(press_once_it_waits)
        next(future.reports())
    gate.open()
    assert list(future.reports()) == [{"step": 0}]
