"""Stopping a task ends the processes that it started, and no others."""

import importlib
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from gpupool import TaskInterruptedError, TaskTimeoutError, per_worker
from tests.support.faults import stubborn
from tests.support.forms import FORKED, SLOWNESS
from tests.support.leaks import is_alive
from tests.support.scripts import SLEEPER
from tests.support.skips import needs_fork, not_on_windows
from tests.support.tasks import kept

pytestmark = pytest.mark.also_portable


def arriving(gate, first="pass"):
    """The command of a program that arrives at `gate`, and stays."""
    arrive = "open(os.path.join(sys.argv[1], f'at-{os.getpid()}-0'), 'w').close()"
    program = f"import os, signal, sys, time; {first}; {arrive}; time.sleep(600)"
    return [sys.executable, "-S", "-c", program, str(gate.folder)]


def deaf(gate):
    """A shell's line for one that ignores SIGTERM."""
    return subprocess.list2cmdline(arriving(gate, "signal.signal(signal.SIGTERM, signal.SIG_IGN)"))


def start_server():
    server = subprocess.Popen(SLEEPER)
    kept()[server.pid] = server
    return server.pid


def stop(executor, future, *gates):
    """Interrupt once all have arrived, and wait until the worker is free again."""
    for gate in gates:
        gate.wait_for()
    executor.interrupt()
    assert isinstance(future.exception(), TaskInterruptedError)
    return executor.submit(os.getpid).result()


def in_a_shell(child, gate):
    gate.arrive()
    subprocess.run(f"{deaf(child)}; true", shell=True)


def in_a_shell_with_its_own_session(child, gate):
    gate.arrive()
    subprocess.run(f"{deaf(child)}; true", shell=True, start_new_session=True)


def orphaned(child, gate):
    subprocess.run([sys.executable, "-c", "import subprocess, sys; subprocess.Popen(sys.argv[1:])", *arriving(child)])
    gate.hold()


def as_a_daemon(child, gate):
    subprocess.run(f"{deaf(child)} &", shell=True, start_new_session=True)
    gate.hold()


def waited_for_in_the_clean_up(child, gate):
    with subprocess.Popen(arriving(child)):
        gate.hold()


def forked(child, gate):
    kept()["fork"] = multiprocessing.get_context("fork").Process(target=child.hold)
    kept()["fork"].start()
    gate.hold()


def in_the_clean_up(child, gate):
    try:
        gate.hold()
    finally:
        (child.folder / f"at-{subprocess.Popen(SLEEPER).pid}-0").touch()


posix = not_on_windows("it needs a POSIX shell")
WAYS = [
    pytest.param(in_a_shell, marks=[posix, pytest.mark.also_ray]),
    pytest.param(in_a_shell_with_its_own_session, marks=posix),
    pytest.param(orphaned, marks=pytest.mark.also_windows),
    pytest.param(as_a_daemon, marks=pytest.mark.skipif(not FORKED, reason="nothing leads to it")),
    pytest.param(waited_for_in_the_clean_up, marks=pytest.mark.also_windows),
    pytest.param(forked, marks=needs_fork),
]


@pytest.mark.parametrize("task", WAYS)
def test_an_interrupt_ends_them_and_keeps_the_worker_and_an_earlier_tasks(on_cpu, gates, task):
    child, gate = gates(), gates()
    server = on_cpu.submit(start_server)  # the next task is sent ahead, and begins in the same tick of the clock
    worker = stop(on_cpu, on_cpu.submit(task, child, gate), child, gate)
    assert not is_alive(*child.arrivals())
    assert is_alive(server.result()) and [worker] == gate.arrivals()


def test_those_that_the_clean_up_starts_end_too(on_cpu, gates):
    child, gate = gates(), gates()
    stop(on_cpu, on_cpu.submit(in_the_clean_up, child, gate), gate)
    assert not is_alive(*child.arrivals())


def test_a_task_that_fails_by_itself_keeps_them(on_cpu):
    def task():
        raise KeyboardInterrupt(start_server())

    assert is_alive(*on_cpu.submit(task).exception().args)


@pytest.mark.parametrize("is_stubborn", [False, True])
def test_they_have_ended_before_the_retry_starts(new_pool, gates, is_stubborn):
    child, gate = gates(), gates()

    def task():
        if gate.arrivals():
            return [is_alive(pid) for pid in child.arrivals()]
        process = subprocess.Popen(SLEEPER, start_new_session=True)
        (child.folder / f"at-{process.pid}-0").touch()
        return stubborn(gate) if is_stubborn else gate.hold()

    assert new_pool(task_timeout=0.5 * SLOWNESS, retries=1).submit(task).result() == [False]


def test_those_of_the_initializer_a_load_and_an_import_stay(new_pool, gate, tmp_path, monkeypatch):
    (tmp_path / "with_server.py").write_text(f"import subprocess\nserver = subprocess.Popen({SLEEPER})")
    monkeypatch.syspath_prepend(tmp_path)
    load = per_worker(start_server)

    def task():
        before = start_server()
        kept()["lasting"] = [*list(kept())[:1], load(), importlib.import_module("with_server").server.pid]
        kept()["own"] = [before, start_server()]
        gate.hold()

    executor = new_pool(initializer=start_server)
    stop(executor, executor.submit(task), gate)
    lasting, own = executor.submit(lambda: (kept()["lasting"], kept()["own"])).result()
    assert [is_alive(pid) for pid in lasting + own] == [True, True, True, False, False]


def test_those_of_a_load_that_was_stopped_end(on_cpu, gates):
    child, gate = gates(), gates()
    stop(on_cpu, on_cpu.submit(per_worker(waited_for_in_the_clean_up), child, gate), child, gate)
    assert not is_alive(*child.arrivals())


@posix
def test_what_an_earlier_tasks_server_starts_meanwhile_stays(on_cpu, gates):
    child, gate = gates(), gates()

    def start():
        line = f"read _; ({deaf(child)} &); read _"
        kept()["shell"] = subprocess.Popen(line, shell=True, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    on_cpu.submit(start).result()
    stop(on_cpu, on_cpu.submit(lambda: (kept()["shell"].stdin.write(b"\n"), gate.hold())), child, gate)
    [orphan] = child.arrivals()
    assert is_alive(orphan)
    os.kill(orphan, 9)


@needs_fork
@pytest.mark.parametrize("persistent", [False, True])
def test_a_data_loader_that_is_kept_works_in_the_next_task(on_cpu, gate, persistent):
    def task():
        kept()["loader"] = torch.utils.data.DataLoader(range(6), num_workers=1, persistent_workers=persistent)
        kept()["epoch"] = iter(kept()["loader"])
        next(kept()["epoch"])
        gate.hold()

    assert [stop(on_cpu, on_cpu.submit(task), gate)] == gate.arrivals()
    assert on_cpu.submit(lambda: [int(row) for row in kept()["loader"]]).result() == list(range(6))


@needs_fork
def test_the_tracker_of_multiprocessing_stays(on_cpu, gate):
    def task():
        tracker = importlib.import_module("multiprocessing.resource_tracker")
        tracker.ensure_running()
        kept()["tracker"] = tracker._resource_tracker._pid
        gate.hold()

    stop(on_cpu, on_cpu.submit(task), gate)
    assert is_alive(on_cpu.submit(lambda: kept()["tracker"]).result())


def test_a_stage_that_times_out_loses_them_and_the_other_cpu_workers_stay(new_pool, gates):
    child, gate = gates(), gates()

    def preprocess(item):
        if item:
            (child.folder / f"at-{subprocess.Popen(SLEEPER).pid}-0").touch()
            gate.hold()
        return os.getpid()

    executor = new_pool(task_timeout=0.5 * SLOWNESS)
    options = {"preprocess": preprocess, "cpu_workers": 1, "return_exceptions": True}
    cpu_worker, error = executor.map_batches(lambda batch: batch, [0, 1], **options)
    assert isinstance(error, TaskTimeoutError)
    assert child.arrivals() and not any(map(is_alive, child.arrivals()))
    assert isinstance(executor.submit(gate.hold).exception(), TaskTimeoutError)
    assert is_alive(int(cpu_worker))


def through_a_fork_server(command):
    process = multiprocessing.get_context("forkserver").Process(target=os.execv, args=(command[0], command))
    process.start()
    process.join()
    return process.exitcode


@needs_fork
def test_the_fork_server_of_multiprocessing_stays_and_its_children_end(new_pool, gate):
    executor = new_pool()
    for count in (1, 2):  # the first task starts the server, and the second finds it running
        future = executor.submit(through_a_fork_server, arriving(gate))
        children = gate.wait_for(count)
        stop(executor, future)
        assert not any(map(is_alive, children))
    assert executor.submit(through_a_fork_server, [sys.executable, "-S", "-c", ""]).result() == 0


def make_process_pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


@needs_fork
def test_only_a_process_pool_that_the_stopped_task_has_made_loses_its_workers(new_pool, gate):
    load = per_worker(make_process_pool)

    def workers():
        return [pool.submit(os.getpid).result() for pool in (kept()["pool"], load())]

    def task():
        own = make_process_pool()
        kept().update(lasting=workers(), own=own.submit(os.getpid).result())
        gate.hold()

    executor = new_pool(initializer=lambda: kept().update(pool=make_process_pool()))
    stop(executor, executor.submit(task), gate)
    lasting, own = executor.submit(lambda: (kept()["lasting"], kept()["own"])).result()
    assert not is_alive(own)
    assert executor.submit(workers).result() == lasting
