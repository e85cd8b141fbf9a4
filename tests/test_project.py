"""The public surface."""

import inspect

import pytest
from packaging.requirements import Requirement

import gpupool
from tests.support.scripts import ROOT, run_python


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


def test_the_dev_extra_asks_for_ray_only_where_there_is_one():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]

    def needs(extra, python):
        for one in map(Requirement, project["optional-dependencies"][extra]):
            if one.marker is None or one.marker.evaluate({"python_version": python}):
                yield one.name
                for inner in one.extras if one.name == "gpupool" else ():
                    yield from needs(inner, python)

    assert ["ray" in needs("dev", python) for python in ("3.10", "3.11")] == [False, True]
