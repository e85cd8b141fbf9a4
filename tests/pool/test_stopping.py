"""`interrupt`, `terminate_workers`, `kill_workers`, and cancelling on a large scale."""

import concurrent.futures as cf
import contextlib
import itertools
import os
import signal
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import pytest

from gpupool import GPUPoolError, TaskInterruptedError
from tests.support.faults import stubborn, stuck_in_c, wait_until_gone
from tests.support.gates import PATIENCE
from tests.support.skips import not_on_windows
from tests.support.tasks import identity, kept, on_every_worker

pytestmark = pytest.mark.also_ray


@pytest.mark.smoke
@pytest.mark.also_windows
@pytest.mark.also_portable
def test_interrupt_stops_all_work_and_keeps_the_workers(new_pool, gates):
    def careless():
        kept()["model"] = "loaded"
        with contextlib.suppress(Exception):
            held.arrive()
            while True:
                time.sleep(0.01)

    executor, held, never = new_pool(2, retries=3), gates(), gates()
    running = [executor.submit(careless) for _ in range(2)]
    pids = held.wait_for(2)
    waiting = [executor.submit(never.arrive) for _ in range(50)]
    results = executor.map(lambda _: never.arrive(), list(range(500)))
    executor.interrupt()
    assert not cf.wait(running + waiting, PATIENCE).not_done
    for error in (future.exception() for future in running):
        assert isinstance(error, TaskInterruptedError) and isinstance(error, GPUPoolError)
    assert all(future.cancelled() for future in waiting)
    with pytest.raises((cf.CancelledError, TaskInterruptedError)):
        list(results)
    survivors = on_every_worker(executor, 2, gates(), lambda: (os.getpid(), kept()["model"]))
    assert set(survivors) == {(pid, "loaded") for pid in pids}
    assert (len(held.arrivals()), never.arrivals()) == (2, [])


@pytest.mark.parametrize("method", ["map", "map_unordered"])
def test_interrupt_ends_a_map_that_waits_for_its_reader(new_pool, gate, method):
    executor, other = new_pool(), new_pool()
    results = getattr(executor, method)(lambda _: gate.arrive(), range(100), buffersize=4)
    elsewhere = other.map(identity, range(10), buffersize=2)
    executor.submit(int).result()  # behind all that the map has read
    executor.interrupt()
    assert len(list(itertools.islice(results, 4))) == 4
    with pytest.raises(cf.CancelledError):
        next(results)
    assert len(gate.arrivals()) == 4
    assert list(elsewhere) == list(executor.map(identity, range(10), buffersize=2)) == list(range(10))


def test_interrupt_kills_only_the_tasks_that_will_not_stop(new_pool, gates):
    executor, willing, unwilling = new_pool(3), gates(), gates()
    running = [
        executor.submit(willing.hold),
        *(executor.submit(task, unwilling) for task in (stubborn, stuck_in_c)),
    ]
    (survivor,) = willing.wait_for()
    doomed = unwilling.wait_for(2)
    executor.interrupt()
    assert [type(future.exception()) for future in running] == [TaskInterruptedError] * 3
    wait_until_gone(*doomed)
    assert survivor in on_every_worker(executor, 3, gates(), os.getpid)


def test_an_interrupt_never_hits_a_task_submitted_after_it(new_pool):
    executor = new_pool()
    pid = executor.submit(os.getpid).result()
    for turn in range(60):
        earlier = [executor.submit(identity, i) for i in range(turn % 6)]
        executor.interrupt()
        assert executor.submit(lambda: time.sleep(0.002) or os.getpid()).result() == pid
        for i, future in enumerate(earlier):
            with contextlib.suppress(cf.CancelledError, TaskInterruptedError):
                assert future.result() == i


def test_an_interrupt_spares_a_worker_that_is_still_loading(new_pool, gate):
    executor = new_pool(initializer=gate.hold)
    waiting = executor.submit(int)
    (pid,) = gate.wait_for()
    executor.interrupt()
    assert not cf.wait([waiting], PATIENCE).not_done
    gate.open()
    assert (waiting.cancelled(), executor.submit(os.getpid).result()) == (True, pid)


@pytest.mark.also_windows
@pytest.mark.parametrize("method", ["terminate_workers", "kill_workers"])
def test_ending_the_workers_ends_every_future_and_closes_the_pool(new_pool, gate, method):
    executor = new_pool(2, retries=3)
    running = [executor.submit(gate.hold), executor.submit(stuck_in_c, gate)]
    pids = gate.wait_for(2)
    waiting = [executor.submit(gate.arrive) for _ in range(20)]
    getattr(executor, method)()
    wait_until_gone(*pids)
    assert all(isinstance(future.exception(), BrokenProcessPool) for future in running)
    assert all(future.cancelled() for future in waiting)
    with pytest.raises(RuntimeError):
        executor.submit(int)
    executor.shutdown()
    getattr(executor, method)()
    assert gate.arrivals() == pids


@pytest.mark.parametrize(("method", "noticed"), [("terminate_workers", 1), ("kill_workers", 0)])
@not_on_windows("Windows has only one way to end a process")
def test_a_task_can_notice_terminate_but_not_kill(new_pool, gates, method, noticed):
    def task():
        signal.signal(signal.SIGTERM, lambda *_: (handled.arrive(), os._exit(1)))
        held.hold()

    executor, held, handled = new_pool(), gates(), gates()
    future = executor.submit(task)
    pids = held.wait_for()
    getattr(executor, method)()
    wait_until_gone(*pids)
    assert future.exception() is not None
    assert len(handled.arrivals()) == noticed


def test_cancelling_from_four_threads_while_tasks_run(new_pool, gate, tmp_path):
    def task(log, i):
        with open(log, "a") as file:
            file.write(f"{i}\n")
        return i

    executor, log = new_pool(2), tmp_path / "started"
    for _ in range(2):
        executor.submit(gate.hold)
    futures = [executor.submit(task, log, i) for i in range(2000)]
    gate.wait_for(2)
    assert futures[-1].cancel()
    with cf.ThreadPoolExecutor(4) as threads:
        gate.open()
        shares = threads.map(lambda k: [i for i in range(k, 2000, 5) if futures[i].cancel()], range(4))
    cancelled = {1999}.union(*shares)
    assert not cf.wait(futures, PATIENCE).not_done
    executor.shutdown()
    ran = [future.result() for future in futures if not future.cancelled()]
    assert ran == sorted(map(int, log.read_text().split())) == sorted(set(range(2000)) - cancelled)


@pytest.mark.also_portable
@not_on_windows("there, nothing ends a wait for a lock")
def test_interrupt_after_interrupt_ends_a_wait_for_a_lock_among_other_threads(new_pool, gates):
    def task(gate):
        threading.Thread(target=time.sleep, args=(PATIENCE,), daemon=True).start()
        threading.Timer(0.05, gate.arrive).start()
        threading.Event().wait()

    executor = new_pool()
    pid = executor.submit(os.getpid).result()
    for _ in range(5):
        future = executor.submit(task, gate := gates())
        assert gate.wait_for() == [pid]
        executor.interrupt()
        assert isinstance(future.exception(), TaskInterruptedError)
