"""A slow pickle or a blocked stream holds up only what depends on it, and nothing is lost behind it."""

import contextlib
import os
import sys
from concurrent.futures import CancelledError
from fractions import Fraction
from unittest import mock

import pytest
import torch

from gpupool import TaskInterruptedError, TaskTimeoutError, WorkerCrashedError
from gpupool._worker.output.lines import Lines
from gpupool._worker.output.sender import Sender
from tests.pool.errands import spies
from tests.pool.errands.spies import SlowToPickle, SlowToUnpickle
from tests.support.faults import die, wait_until_gone
from tests.support.gates import PATIENCE, eventually
from tests.support.scripts import run_script
from tests.support.tasks import LARGE, identity


@pytest.fixture
def block(monkeypatch):
    made = spies.Block()
    monkeypatch.setattr(spies, "block", made)
    yield made
    made.open()


@contextlib.contextmanager
def blocked_stdout():
    with contextlib.redirect_stdout(spies.BlockedStream()) as stream:
        try:
            yield stream
        finally:
            spies.block.open()


def assert_others_go_on(executor):
    """On every worker, with values that need pickling and with those that do not."""
    thirds = [Fraction(number, 3) for number in range(8)]
    assert [executor.submit(identity, one).result(PATIENCE) for one in [*thirds, 1, 2]] == [*thirds, 1, 2]
    assert list(executor.map(identity, thirds, timeout=PATIENCE)) == thirds


def chatter(gate):
    """Arrive after every 100 kB."""
    for _ in range(500):
        print("x" * 99_999)
        gate.arrive()


@pytest.mark.contract
def test_a_slow_unpickle_holds_up_no_other_result(pool, block):
    slow = pool.submit(SlowToUnpickle, 5)
    block.wait_until_reached()
    assert_others_go_on(pool)
    assert (slow.done(), slow.running(), slow.cancel()) == (False, True, False)
    block.open()
    assert slow.result() == 5


def test_a_slow_unpickle_holds_up_no_other_workers_result_in_its_own_map(pool, block, gate):
    def task(number):
        gate.meet(2)
        return gate.hold(Fraction(1, 3)) if number else SlowToUnpickle(5)

    results = pool.map_unordered(task, range(2), timeout=PATIENCE)
    block.wait_until_reached()
    gate.open()
    assert next(results) == (1, Fraction(1, 3))
    block.open()
    assert list(results) == [(0, 5)]


def test_a_stream_keeps_its_order_behind_a_slow_item(solo, block):
    stream = solo.stream(lambda: iter([SlowToUnpickle(0), 1, Fraction(2), 3]), buffersize=8)
    block.wait_until_reached()
    assert_others_go_on(solo)
    block.open()
    assert list(stream) == [0, 1, 2, 3]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_slow_item_holds_up_no_other_call(pool, block, is_interrupted):
    results = pool.map(abs, [-1, SlowToPickle(), -2], timeout=PATIENCE)
    assert next(results) == 1
    block.wait_until_reached()
    assert_others_go_on(pool)
    if is_interrupted:
        pool.interrupt()
        with pytest.raises(CancelledError):
            next(results)
    else:
        block.open()
        assert list(results) == [7, 2]


@pytest.mark.parametrize("ending", ["death", "interrupt", "shutdown", "kill_workers"])
def test_results_that_wait_to_be_unpickled_outlast(new_pool, block, ending):
    executor = new_pool()
    called = []
    futures = [executor.submit(lambda n: SlowToUnpickle(torch.full((LARGE,), n)), n) for n in range(3)]
    futures[-1].add_done_callback(called.append)
    pid = executor.submit(os.getpid).result(PATIENCE)
    if ending == "death":
        assert isinstance(executor.submit(die).exception(PATIENCE), WorkerCrashedError)
    elif ending == "interrupt":
        executor.interrupt()
    elif ending == "shutdown":
        executor.shutdown(wait=False, cancel_futures=True)
        wait_until_gone(pid)
    else:
        executor.kill_workers()
        executor.shutdown()
    assert not any(future.done() for future in futures)
    block.open()
    if ending == "shutdown":
        executor.shutdown()
        assert all(future.done() for future in futures)
    assert [future.result(PATIENCE).unique().tolist() for future in futures] == [[0], [1], [2]]
    eventually(lambda: called, "the callback")


@pytest.mark.contract
def test_a_blocked_stream_holds_up_only_the_tasks_that_print(solo, block):
    with blocked_stdout() as stream:
        futures = [solo.submit(lambda n: print(n) or n, n) for n in range(3)]
        assert_others_go_on(solo)
        assert not any(future.done() for future in futures)
        block.open()
        assert (futures[-1].result(), stream.getvalue()) == (2, "0\n1\n2\n")
        assert [future.result() for future in futures] == [0, 1, 2]


@pytest.mark.contract
def test_a_worker_waits_for_a_blocked_stream_and_loses_no_line(solo, block, gate):
    def task():
        from gpupool._worker.output import sender

        sleep = sender.time.sleep
        sender.time = type("Time", (), {"sleep": lambda seconds: (gate.arrive(), sleep(0.05))})
        try:
            count = 0
            while not gate.arrivals() and count < 2000:
                print(f"{count:<99999}")
                sleep(0.001)
                count += 1
            return count
        finally:
            sender.time = sys.modules["time"]

    with blocked_stdout() as stream:
        future = solo.submit(task)
        gate.wait_for()
        block.open()
        count = future.result(PATIENCE)
        assert stream.getvalue().split() == list(map(str, range(count)))


@pytest.mark.parametrize("error", [TaskTimeoutError, TaskInterruptedError])
def test_a_task_that_waits_to_print_is_stopped_like_any_other(new_pool, block, gate, error):
    executor = new_pool(task_timeout=1 if error is TaskTimeoutError else None)
    pid = executor.submit(os.getpid).result()
    with blocked_stdout():
        future = executor.submit(chatter, gate)
        if error is TaskInterruptedError:
            gate.wait_for(10)
            executor.interrupt()
        assert isinstance(future.exception(PATIENCE), error)
        assert executor.submit(os.getpid).result(PATIENCE) == pid
        assert len(gate.arrivals()) < 100  # ten megabytes
        block.open()
        executor.shutdown()


def test_an_interrupt_frees_a_result_from_behind_a_blocked_stream(solo, block):
    with blocked_stdout():
        future = solo.submit(lambda: print("text") or 5)
        solo.submit(int).result(PATIENCE)
        solo.interrupt()
        assert future.result(PATIENCE) == 5


def test_a_blocked_bar_holds_up_no_result(solo, block, gate):
    block.open()
    with contextlib.redirect_stderr(spies.BlockedStream()):
        results = solo.map(gate.hold, range(4), progress=True, timeout=PATIENCE)
        spies.block = second = spies.Block()
        try:
            gate.open()
            second.wait_until_reached()
            assert [next(results) for _ in range(3)] == [0, 1, 2]
            assert_others_go_on(solo)
        finally:
            second.open()
        assert list(results) == [3]


def test_a_crash_in_a_batch_that_has_printed_is_blamed_on_its_item(solo, capsys):
    def function(batch):
        print("running")
        return die() if 1 in batch else batch

    results = list(solo.map_batches(function, range(3), batch_size=1, return_exceptions=True))
    assert isinstance(results.pop(1), WorkerCrashedError)
    assert (results, capsys.readouterr().out) == ([0, 2], "running\n" * 4)


def test_exit_waits_for_output_and_results(tmp_path):
    source = """
        import fractions, sys, time, gpupool

        class Slow:
            def write(self, text):
                time.sleep(0.1)
                sys.__stdout__.write(text)
            def flush(self):
                sys.__stdout__.flush()

        sys.stdout = Slow()
        executor = gpupool.GPUPoolExecutor(1, devices="cpu")
        executor.map(print, [fractions.Fraction(1, 2)])
        future = executor.submit(lambda: print("text") or fractions.Fraction(1, 3))
        future.add_done_callback(lambda _: print(future.result()))
    """
    assert sorted(run_script(tmp_path, source).stdout.split()) == ["1/2", "1/3", "text"]


def test_an_unfinished_line_grows_in_place():
    """Copying it at each write would take quadratic time."""
    sent = []
    sender = Sender(mock.Mock(put=sent.append), mock.MagicMock(**{"status_page.holds_output": False}))
    lines = Lines(1, sender)
    lines.write(b"0")
    (line,) = sender.partial.values()
    lines.write(b", 1")
    assert line == b"0, 1"
    lines.write(b"\n2")
    sender.end_task()
    assert [message.text for message in sent] == ["0, 1\n", "2\n"]
