"""The public surface."""

import inspect

import gpupool
from tests.support.scripts import run_python


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_public_names():
    errors = {"GPUPoolError", "BrokenPoolError", "TaskInterruptedError", "TaskTimeoutError", "WorkerCrashedError"}
    errors |= {"CheckpointError", "TransferError"}
    returned = {"ExecutorView", "Predictor", "Stats", "Stream", "TaskFuture", "WorkerInfo"}
    names = {"GPUPoolExecutor", "current_worker", "per_worker", "report", "share", "split_on_oom", *errors, *returned}
    assert all(getattr(gpupool, name).__name__ == name for name in names)
    assert public(gpupool) - {"joblib", "ray"} == set(gpupool.__all__) == names


def test_the_executors_methods_and_options():
    assert public(gpupool.GPUPoolExecutor) == {
        "submit", "map", "stream", "run_all", "batched", "interrupt", "options",
        "map_batches", "map_unordered", "stats", "trace", "shutdown", "terminate_workers", "kill_workers",
    }  # fmt: skip
    assert list(inspect.signature(gpupool.GPUPoolExecutor).parameters) == [
        "max_workers", "devices", "gpus_per_worker", "workers_per_device", "initializer", "initargs",
        "max_tasks_per_child", "retries", "task_timeout", "to_device", "preload", "idle_timeout",
    ]  # fmt: skip


def test_importing_the_package_loads_no_torch_and_starts_no_thread():
    program = "import gpupool, sys, threading; print({'torch', 'numpy'} & set(sys.modules), threading.active_count())"
    assert run_python("-c", program).stdout == "set() 1\n"
