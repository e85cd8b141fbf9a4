"""`idle_timeout`, and workers whose GPU has no room, in real pools."""

import os
from pathlib import Path

import pytest
import torch

from gpupool import BrokenPoolError, _doctor, current_worker, per_worker, share
from gpupool._os.ipc import name_lock
from tests.machines.simulated import CUDA
from tests.support.gates import eventually
from tests.support.skips import needs_fork_server
from tests.support.tasks import LARGE

BRIEF = 0.1


def states(executor):
    return [worker.state for worker in executor.stats()]


def wait_until(executor, *expected):
    eventually(lambda: sorted(states(executor)) == sorted(expected), f"the states {expected}")


@per_worker
def loaded_in():
    return os.getpid()


@pytest.mark.contract
def test_an_idle_worker_ends_and_the_next_task_starts_another(new_pool, gate):
    executor = new_pool(idle_timeout=BRIEF, initializer=gate.arrive)
    data = share(torch.arange(LARGE))
    kept, first = executor.submit(lambda x: (x + 1, loaded_in()), data).result()
    wait_until(executor, "dormant")
    total, second = executor.submit(lambda x: (x.sum(), loaded_in()), data).result()
    assert first != second and {first, second} <= set(gate.arrivals())
    assert torch.equal(kept, data + 1) and total == data.sum()
    wait_until(executor, "dormant")
    executor.shutdown()
    assert states(executor) == ["ended"]


def test_only_the_workers_that_tasks_need_are_started(new_pool, gate):
    executor = new_pool(3, idle_timeout=BRIEF)
    wait_until(executor, *["dormant"] * 3)
    held = [executor.submit(gate.hold)]
    gate.wait_for(1)
    assert sum(worker.restarts for worker in executor.stats()) == 1
    held.append(executor.options(fresh=True).submit(gate.hold))
    gate.wait_for(2)
    assert sum(worker.restarts for worker in executor.stats()) == 2
    gate.open()
    wait_until(executor, *["dormant"] * 3)
    assert executor.run_all(lambda: current_worker().rank) == [0, 1, 2]
    wait_until(executor, *["dormant"] * 3)
    assert executor.options(ranks=2).submit(os.getenv, "RANK").result() == ["0", "1"]


def test_a_stream_and_a_batched_function_keep_their_workers(new_pool):
    executor = new_pool(2, idle_timeout=BRIEF)
    stream = executor.stream(lambda: iter(os.getpid, None))
    pid = next(stream)
    wait_until(executor, "dormant", "idle")
    assert [next(stream) for _ in range(4)] == [pid] * 4
    stream.close()
    wait_until(executor, "dormant", "dormant")
    predict = executor.batched(lambda rows: rows + 1)
    assert predict(1) == 2
    wait_until(executor, "idle", "idle")
    pids = [worker.pid for worker in executor.stats()]
    witness = new_pool(idle_timeout=3 * BRIEF)
    wait_until(witness, "dormant")
    assert [worker.pid for worker in executor.stats()] == pids
    predict.close()
    wait_until(executor, "dormant", "dormant")


@needs_fork_server
def test_cpu_workers_end_with_their_worker(new_pool):
    import psutil

    executor = new_pool(idle_timeout=BRIEF)
    for _ in range(2):
        pids = executor.map_batches(lambda batch: batch, range(4), preprocess=lambda _: os.getpid(), cpu_workers=1)
        (pid,) = set(map(int, pids))
        wait_until(executor, "dormant")
        assert not psutil.pid_exists(pid)


def test_an_idle_pool_lets_another_have_its_free_gpu_and_then_waits_for_it(machine, nvml, new_pool, plan, notices):
    executor = new_pool(1, devices="free", idle_timeout=BRIEF)
    wait_until(executor, "dormant")
    name = f"gpupool-gpu-{machine.cards[0].uuid}"
    other = eventually(lambda: name_lock.try_lock(name))
    try:
        future = executor.submit(lambda: (os.environ[CUDA], name_lock.try_lock(name) is None))
        eventually(lambda: notices("worker 0", "waiting for room", "cuda:0 is reserved by another pool"))
        assert states(executor) == ["waiting for room"]
    finally:
        other.close()
    assert future.result() == ("0", True)


def fill(flag):
    if Path(f"{flag}{os.environ[CUDA]}").exists():
        raise torch.OutOfMemoryError("CUDA out of memory")


def test_a_worker_whose_gpu_is_full_is_tried_again(machine, new_pool, tmp_path, notices):
    (tmp_path / "full1").touch()
    executor = new_pool(2, devices="cuda", initializer=fill, initargs=[tmp_path / "full"])
    eventually(lambda: notices("worker 1, on cuda:1, is waiting for room", "out of memory"))
    assert set(executor.map(os.getenv, [CUDA] * 4)) == {"0"}
    assert set(map(int, executor.map_batches(lambda batch: batch, range(4)))) == set(range(4))
    assert executor.batched(lambda rows: rows + 1)(1) == 2
    assert states(executor)[1] == "waiting for room"
    (tmp_path / "full1").unlink()
    assert executor.run_all(os.getenv, CUDA) == ["0", "1"]
    assert len(notices()) == 1


def test_an_initializer_that_fits_nowhere_still_breaks_the_pool(new_pool, tmp_path):
    (tmp_path / "full").touch()
    with pytest.raises(BrokenPoolError, match="out of memory"):
        new_pool(initializer=lambda: fill(tmp_path / "full")).submit(int).result()


def test_the_doctor_does_not_wait_for_a_gpu_that_is_taken(new_pool, tmp_path, monkeypatch, notices):
    (tmp_path / "no_context.py").write_text("raise RuntimeError('CUDA error: device(s) is/are busy or unavailable')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_doctor, "GPUPoolExecutor", lambda devices: new_pool(preload=["no_context"]))
    report = _doctor.Report()
    _doctor._check_device(report, "cpu")
    (problem,) = report.problems
    assert "busy or unavailable" in problem.what and "exclusive mode" in problem.fix


@pytest.mark.parametrize("value", [0, -1, "1", True])
def test_a_bad_idle_timeout_is_refused(new_pool, value):
    with pytest.raises((TypeError, ValueError), match="idle_timeout"):
        new_pool(idle_timeout=value)
