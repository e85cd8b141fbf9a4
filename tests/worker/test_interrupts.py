"""Interrupts that land where they could do lasting harm."""

import importlib
import threading

from gpupool import TaskInterruptedError
from tests.support.forms import SLOWNESS


def test_an_interrupt_waits_for_an_import_to_finish(new_pool, gate, tmp_path, monkeypatch):
    source = f"from tests.support.gates import *\nPath({str(gate.folder)!r}, 'at-1-1').touch()\n"
    source += f"eventually(Path({str(gate.folder)!r}, 'open').exists)\n"
    (tmp_path / "slow_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def task():
        importlib.import_module("slow_import")
        threading.Event().wait()

    executor = new_pool()
    future = executor.submit(task)
    gate.wait_for()
    executor.interrupt()
    gate.open()
    assert isinstance(future.exception(), TaskInterruptedError)
    assert executor.submit(lambda: "slow_import" in importlib.sys.modules).result()


def test_a_future_whose_lock_is_held_does_not_stop_the_others(new_pool, gate):
    executor = new_pool()
    stuck, other = executor.submit(gate.hold, 1), executor.submit(int, 2)
    with stuck._condition:  # as Ctrl-C inside `wait` leaves it
        gate.open()
        assert other.result(timeout=30 * SLOWNESS) == 2
    assert stuck.result(timeout=30 * SLOWNESS) == 1


def test_a_tasks_thread_finishes_before_its_worker_ends(new_pool, tmp_path):
    executor = new_pool()
    executor.submit(lambda: threading.Timer(0.2, (tmp_path / "written").touch).start()).result()
    executor.shutdown()
    assert (tmp_path / "written").exists()
