"""The public surface, and the direction of imports."""

import ast
import importlib.util
import inspect
import re

import gpupool
from tests.support.scripts import ROOT, run_python


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_public_names():
    errors = {"GPUPoolError", "BrokenPoolError", "TaskInterruptedError", "TaskTimeoutError", "WorkerCrashedError"}
    errors |= {"CheckpointError", "TransferError"}
    returned = {"Predictor", "Stats", "Stream", "WorkerInfo"}
    names = {"GPUPoolExecutor", "current_worker", "per_worker", "share", "split_on_oom", *errors, *returned}
    assert all(getattr(gpupool, name).__name__ == name for name in names)
    assert public(gpupool) - {"joblib", "ray"} == set(gpupool.__all__) == names


def test_the_executors_methods_and_options():
    assert public(gpupool.GPUPoolExecutor) == {
        "submit", "map", "stream", "run_all", "batched", "interrupt",
        "map_unordered", "stats", "trace", "shutdown", "terminate_workers", "kill_workers",
    }  # fmt: skip
    assert list(inspect.signature(gpupool.GPUPoolExecutor).parameters) == [
        "max_workers", "devices", "workers_per_device", "initializer", "initargs", "max_tasks_per_child",
        "retries", "task_timeout", "to_device",
    ]  # fmt: skip


def test_importing_the_package_loads_no_torch_and_starts_no_thread():
    program = "import gpupool, sys, threading; print({'torch', 'numpy'} & set(sys.modules), threading.active_count())"
    assert run_python("-c", program).stdout == "set() 1\n"


def imports_in(package):
    """Each file and the full name of something that it imports, inside functions too."""
    paths = list(ROOT.joinpath(*package.split(".")).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                home = ".".join(path.parent.relative_to(ROOT).parts)
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), home)
                yield from ((path.name, f"{module}.{alias.name}") for alias in node.names)


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def test_the_core_imports_no_threads_clocks_sockets_or_torch():
    core = "gpupool._scheduler"
    pure = "__future__", "bisect", "collections", "dataclasses", "enum", "heapq", "itertools", "math", "typing"
    assert [(file, name) for file, name in imports_in(core) if not is_within(name, core, *pure)] == []


def test_only_the_launcher_channel_and_memory_modules_ask_which_system_this_is():
    question = re.compile(r"sys\.platform|os\.name|PORTABLE|hasattr\((os|signal|socket|select)\b|\bwin32\b")
    asking = [path for path in (ROOT / "gpupool").rglob("*.py") if question.search(path.read_text("utf-8"))]
    allowed = {"_os", "_launch", "_worker_main", "shared_cache.py"}
    assert asking and [path for path in asking if allowed.isdisjoint(path.relative_to(ROOT).parts)] == []
