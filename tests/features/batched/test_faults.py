"""Strangers, bad clients, dead workers and the end of a predictor."""

import contextlib
import gc
import os
import pickle
import socket
import threading

import numpy as np
import psutil
import pytest
import torch

from gpupool import WorkerCrashedError
from gpupool._features.batched.handshake import SIZE
from gpupool._features.batched.messages import Request
from gpupool._os.ipc import Connection
from gpupool._protocol.channel import Channel
from tests.support import leaks
from tests.support.faults import KILL, KILLED, OnUnpickle, die, fail_at_first, freeze
from tests.support.forms import WINDOWS
from tests.support.gates import PATIENCE, eventually
from tests.support.models import Model, events
from tests.support.predictors import ask, assert_closed, failure, outcomes
from tests.support.tasks import LARGE, SMALL, identity


@contextlib.contextmanager
def stranger(predict):
    """A connection to the one worker of this predictor, made without its secret."""
    if WINDOWS:
        pytest.skip("this stranger speaks through a Unix socket")
    [address] = predict._addresses
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PATIENCE)
        connection.connect(address)
        yield connection


def framed(message):
    """The bytes of a message that a worker would load, if a real client sent them."""
    near, far = socket.socketpair()
    with far, contextlib.closing(Channel(Connection(near))) as channel:
        channel.put(message)
        channel.flush(wait=False)
        return far.recv(1 << 16)


def say_and_be_dropped(connection, data):
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
        while connection.recv(4096):
            pass


@pytest.mark.also_windows
def test_nothing_listens_on_the_network(solo, serve):
    processes = [psutil.Process(), psutil.Process(solo.submit(os.getpid).result())]
    before = [process.net_connections("inet") for process in processes]
    predict = serve(solo, identity)
    assert predict(1) == 1
    assert [process.net_connections("inet") for process in processes] == before


@pytest.mark.parametrize("data", [bytes(4096), b"\xff" * 4096, bytes(range(256)) * 4096], ids=["0", "255", "long"])
def test_a_stranger_who_sends_garbage_is_dropped(solo, serve, data):
    predict = serve(solo, lambda batch: [os.getpid()])
    worker = predict(0)
    with stranger(predict) as connection:
        say_and_be_dropped(connection, data)
    assert predict(0) == worker


@pytest.mark.parametrize("greeting", [0, SIZE, 2 * SIZE], ids=["at once", "no proof", "a wrong proof"])
def test_a_strangers_pickle_is_never_loaded(solo, serve, tmp_path, greeting):
    predict, mark = serve(solo, identity), tmp_path / "loaded"
    predict(0)
    with stranger(predict) as connection:
        say_and_be_dropped(connection, bytes(greeting) + framed(Request(1, OnUnpickle(mark.touch), False, [])))
    assert predict(1) == 1
    assert not mark.exists()


def test_silent_strangers_keep_nobody_out(solo, serve, fork):
    predict = serve(solo, identity)
    predict(0)
    with contextlib.ExitStack() as stack:
        for k in range(40):
            stack.enter_context(stranger(predict)).sendall(b"x" * (k % 2))
        assert fork(lambda: int(predict(1))).result() == 1
        assert solo.submit(abs, -1).result(PATIENCE) == 1


@pytest.mark.parametrize("size", [4000, LARGE])
@pytest.mark.parametrize("stop", [freeze, lambda pid: os.kill(pid, KILL)], ids=["stalled", "dead"])
def test_a_client_that_never_reads_its_answers_harms_nobody(solo, serve, fork, gates, stop, size):
    running, submitted = gates(), gates()
    predict = serve(solo, lambda batch: running.hold(batch[:, None].repeat(1, size)))
    worker = solo.submit(os.getpid).result()
    client = fork(lambda: submitted.hold([predict.submit(k) for k in range(30)]))
    submitted.wait_for()
    running.wait_for()
    stop(client.pid)
    running.open()
    assert [answer.unique().tolist() for answer in ask(predict, range(3))] == [[0], [1], [2]]
    assert solo.submit(os.getpid).result(PATIENCE) == worker


def test_a_worker_keeps_nothing_of_clients_that_are_gone(new_pool, serve, fork):
    executor = new_pool()
    predict = serve(executor, identity)
    predict(0)

    def held():
        return executor.submit(lambda: len(leaks.descriptors()) + len(leaks.shared_memory())).result()

    def come_and_die():
        client = fork(lambda: (predict(np.ones(LARGE)), die()))
        client.join(PATIENCE)
        assert client.exitcode == KILLED

    come_and_die()
    before = held()
    for _ in range(4):
        come_and_die()
    eventually(lambda: held() <= before, "the worker to let go", patience=10)


def test_values_that_cannot_travel_fail_alone(solo, serve):
    predict = serve(solo, lambda batch: [threading.Lock() if word == "lock" else word for word in batch])
    assert "pickle" in str(failure(predict, threading.Lock()))
    unloadable = OnUnpickle(lambda: 1 / 0)
    before, request, answer, after = ask(predict, ["before", unloadable, "lock", "after"])
    assert (before, after) == ("before", "after")
    assert "division" in str(request) and "pickle" in str(answer)


@pytest.mark.also_windows
@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("retries", [0, 1])
def test_when_a_worker_dies_its_calls_end_and_later_ones_work(new_pool, serve, gate, retries, size):
    predict = serve(new_pool(retries=retries), lambda batch: (fail_at_first(gate, 1, die), batch)[1], exactly=2)
    rows = [torch.full((size,), k) for k in range(2)]
    first, later = ask(predict, rows), ask(predict, rows)
    if retries:
        assert all(map(torch.equal, first, rows))
    else:
        assert [type(error) for error in first] == [WorkerCrashedError] * 2
    assert all(map(torch.equal, later, rows))


def test_a_call_that_always_kills_gets_exactly_its_retries(new_pool, serve, gate):
    predict = serve(new_pool(2, retries=2), lambda batch: batch if batch.all() else fail_at_first(gate, 99, die))
    with pytest.raises(WorkerCrashedError):
        predict(0)
    assert len(gate.arrivals()) == 3
    assert ask(predict, [1, 2, 3, 4]) == [1, 2, 3, 4]


def test_another_process_hears_of_a_death_and_finds_the_new_worker(new_pool, serve, fork):
    predict = serve(new_pool(), lambda batch: [os.getpid() if batch.all() else die()])
    old, error, new = fork(lambda: (predict(1), type(failure(predict, 0)), predict(1))).result()
    assert error is WorkerCrashedError and old != new


def test_a_worker_that_died_while_idle_costs_no_call(new_pool, serve):
    executor = new_pool()
    predict = serve(executor, lambda batch: [os.getpid()])
    os.kill(old := predict(0), KILL)
    eventually(lambda: not psutil.pid_exists(old), "the worker to be reaped")
    assert executor.submit(os.getpid).result() == predict(0) != old


def test_it_outlasts_retired_workers_and_an_interrupt(new_pool, serve):
    executor = new_pool(max_tasks_per_child=1)
    predict = serve(executor, torch.neg)
    for k in range(3):
        assert predict(k) == -k
        executor.submit(int).result()
    executor.interrupt()
    assert predict(3) == -3


@pytest.mark.parametrize("end", ["close", "shutdown", "terminate_workers", "kill_workers"])
def test_after_the_end_calls_fail_in_every_process(new_pool, serve, fork, gate, end):
    executor = new_pool()
    predict = serve(executor, identity)
    saved = pickle.dumps(predict)
    connected = fork(lambda: (gate.hold(predict(0)), assert_closed(predict), "refused")[-1])
    gate.wait_for()
    getattr(predict if end == "close" else executor, end)()
    assert_closed(predict)
    if end != "close":
        executor.shutdown()
    gate.open()
    assert connected.result() == "refused"
    assert_closed(pickle.loads(saved))


@pytest.mark.parametrize("end", ["close", "shutdown", "kill_workers"])
def test_a_call_that_waits_for_its_batch_ends_with_the_predictor(new_pool, serve, end):
    executor = new_pool()
    predict = serve(executor, identity, exactly=2)
    assert ask(predict, [1, 2]) == [1, 2]
    waiting = predict.submit(3)
    getattr(predict if end == "close" else executor, end)()
    [outcome] = outcomes([waiting])
    assert isinstance(outcome, RuntimeError | WorkerCrashedError) or outcome == 3


def test_closing_frees_the_function_and_leaves_the_pool_working(solo, serve, tmp_path):
    class Policy:
        def __call__(self, batch):
            self.model = Model(journal, "policy")
            return batch

    journal = tmp_path / "journal"
    predict = serve(solo, Policy())
    predict(0)
    predict.close()
    predict.close()
    eventually(lambda: solo.submit(gc.collect).result() >= 0 and "free policy" in events(journal), patience=10)


def test_closing_in_another_process_ends_only_its_own_use(solo, serve, fork):
    predict = serve(solo, identity)
    assert fork(lambda: (int(predict(1)), predict.close(), assert_closed(predict))[0]).result() == 1
    assert predict(2) == 2
    assert fork(lambda: int(predict(3))).result() == 3


def test_a_pool_that_is_shut_down_makes_no_predictor(new_pool):
    executor = new_pool()
    executor.shutdown()
    with pytest.raises(RuntimeError, match="shut"):
        executor.batched(identity)
