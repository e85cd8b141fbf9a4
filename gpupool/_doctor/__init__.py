"""What `python -m gpupool` checks. Only workers touch CUDA.

Torch is imported late, because one that will not load is among the things to report.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import os
import platform
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import TimeoutError

from gpupool._doctor import fixes
from gpupool._doctor.report import DeviceReport, Report, free_of
from gpupool._errors import GPUPoolError, summarise
from gpupool._executor import GPUPoolExecutor
from gpupool._os import machine

_PACKAGES = ("torch", "numpy", "cloudpickle", "threadpoolctl")
# Seconds for each step in a worker. The first includes importing torch, maybe from a network disk.
_STEP_TIMEOUT = 120.0
_SECONDS_BETWEEN_LOOKS = 0.01
_SAMPLE_BYTES = 32 << 20
_SAMPLES = 16
_LEAST_MEMORY = 512 << 20
_LEAST_FREE_SHARE = 0.1
_TOGETHER_FAILURES = {
    "distinct": "the workers do not each have a GPU of their own",
    "collective": "a sum across all GPUs failed",
    "ranks": "a task with a rank on each GPU failed",
    "one_worker": "one worker with all GPUs failed",
}


def _check_packages(report: Report) -> bool:
    """Returns whether they all load."""
    try:
        report.versions["gpupool"] = importlib.metadata.version("gpupool")
    except importlib.metadata.PackageNotFoundError:
        report.versions["gpupool"] = "(not installed)"
    report.versions |= {"python": platform.python_version(), platform.system().lower(): platform.release()}
    for name in _PACKAGES:
        try:
            report.versions[name] = str(importlib.import_module(name).__version__)
        except Exception as error:
            report.versions[name] = None
            fix = fixes.INSTALL_TORCH if name == "torch" else f"Run `pip install --force-reinstall {name}`."
            report.add(f"{name} cannot be imported: {summarise(error)}", fix)
    if not all(report.versions[name] for name in _PACKAGES):
        return False
    import torch

    report.versions |= {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return True


def _check_machine(report: Report) -> None:
    free = machine.free_memory()
    report.machine = {"cores": machine.cores(), "free_memory": free, "total_memory": machine.total_memory()}
    if free < _LEAST_MEMORY:
        report.add(
            f"only {machine.size_in_words(free)} of memory is free, and tensors travel through it", fixes.FREE_MEMORY
        )


def _find_devices(report: Report) -> tuple[list[str], bool]:
    """Their names, and whether any is a MIG instance."""
    from gpupool._launch import discovery
    from gpupool._launch.launcher import Launcher

    try:
        entries, why_none, identities = discovery.find_gpus(Launcher(os.environ))
    except Exception as error:
        report.add_error("the search for GPUs failed", summarise(error), fixes.CHECK_DRIVER)
        return ["cpu"], False
    if entries:
        return [f"cuda:{index}" for index in range(len(entries))], any(one.is_mig for one in identities)
    if discovery.has_unused_gpu(dict(os.environ)):
        report.add_error("this machine has a GPU that torch cannot use", why_none, fixes.CHECK_DRIVER)
    else:
        report.notes.append(f"No GPU is visible ({why_none}), so pools will run on the CPU.")
    return ["cpu"], False


def _describe_gpu() -> tuple[str, int, int]:
    """In a worker."""
    import torch

    return torch.cuda.get_device_name(), *torch.cuda.mem_get_info()


def _pin_some_memory() -> None:
    """In a worker."""
    import torch

    torch.empty(_SAMPLE_BYTES, dtype=torch.uint8, pin_memory=True)


def _copy_rate(executor: GPUPoolExecutor) -> float:
    import torch

    sample = torch.arange(_SAMPLE_BYTES // 4, dtype=torch.int32)
    expected = -sample

    def results() -> Iterator[torch.Tensor]:
        return executor.map(torch.neg, [sample] * _SAMPLES, buffersize=4, timeout=_STEP_TIMEOUT)

    # This pass also grows and pins the memory that the timed one reuses.
    if not all(torch.equal(result, expected) for result in results()):
        raise RuntimeError("a tensor came back with wrong values")
    began = time.perf_counter()
    moved = sum(result.nbytes for result in results())
    return moved / (time.perf_counter() - began)


def _wait_for_start(executor: GPUPoolExecutor) -> None:
    """A pool would wait for a full GPU to have room, and that is among the things to report."""
    (lifecycle,) = executor._pool.supervisor.driver.lifecycles
    deadline = time.perf_counter() + _STEP_TIMEOUT
    while executor.stats()[0].state in ("starting", "waiting for room"):
        if lifecycle.obstacle:
            raise GPUPoolError(lifecycle.obstacle)
        if time.perf_counter() > deadline:
            raise TimeoutError
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _try_worker(report: Report, found: DeviceReport, executor: GPUPoolExecutor) -> None:
    _wait_for_start(executor)
    on_gpu = found.device != "cpu"
    if on_gpu:
        found.name, free, total = executor.submit(_describe_gpu).result(_STEP_TIMEOUT)
        found.free_memory = free
        found.total_memory = total
        if free < _LEAST_FREE_SHARE * total:
            report.add(f"{found.device} is nearly full, with {free_of(free, total)} free", fixes.MAKE_ROOM)
    found.copy_rate = _copy_rate(executor)
    found.works = True
    if on_gpu and (error := executor.submit(_pin_some_memory).exception(_STEP_TIMEOUT)) is not None:
        report.add(
            f"memory cannot be pinned for {found.device}, so copies are slow: {summarise(error)}",
            "Raise the limit with `ulimit -l unlimited`, or start the container with `--ulimit memlock=-1`.",
        )


def _check_device(report: Report, device: str) -> None:
    """A pool for each device in turn, so that a failure has one owner and no rate is shared."""
    found = DeviceReport(device)
    report.devices.append(found)
    usual_fix = fixes.CHECK_TORCH if device == "cpu" else fixes.CHECK_DRIVER
    try:
        with GPUPoolExecutor(devices=[device]) as executor:
            try:
                _try_worker(report, found, executor)
            except TimeoutError:
                executor.kill_workers()
                report.add(f"the worker on {device} gave no answer in {_STEP_TIMEOUT:g} s", usual_fix)
    except Exception as error:
        report.add_error(f"the worker on {device} failed", summarise(error), usual_fix)


@contextlib.contextmanager
def _pool_with_time_limit(devices: Sequence[str | list[str]]) -> Iterator[GPUPoolExecutor]:
    """A collective may hang where no `task_timeout` runs, in joining its group."""
    with GPUPoolExecutor(devices=devices) as executor:
        deadline = time.perf_counter() + _STEP_TIMEOUT
        timer = threading.Timer(_STEP_TIMEOUT, executor.kill_workers)
        timer.start()
        try:
            yield executor
        except Exception:
            if time.perf_counter() >= deadline:
                raise RuntimeError(f"there was no answer in {_STEP_TIMEOUT:g} s") from None
            raise
        finally:
            timer.cancel()


def _check_together(report: Report, gpus: list[str], has_mig: bool) -> None:
    from gpupool._doctor import together

    shown = []

    def run(key: str, devices: Sequence[str | list[str]], check: Callable[[GPUPoolExecutor], str], fix: str) -> None:
        report.together[key] = False
        try:
            with _pool_with_time_limit(devices) as executor:
                shown.append(check(executor))
            report.together[key] = True
        except NotImplementedError:  # `ranks`, on Windows
            del report.together[key]
        except Exception as error:
            report.add_error(_TOGETHER_FAILURES[key], summarise(error), fix)

    run("distinct", gpus, together.check_distinct, fixes.CHECK_VISIBLE)
    run("collective", gpus, together.check_collective, fixes.CHECK_LINKS)
    run("ranks", gpus, together.check_ranks, fixes.CHECK_LINKS)
    if not has_mig:  # of which a process sees only one
        as_seen = [f"cuda:{index}" for index in range(len(gpus))]
        run("one_worker", [gpus], lambda executor: together.check_one_worker(executor, as_seen), fixes.CHECK_LINKS)
    if shown:
        report.notes.append(f"Together: {'; '.join(shown)}.")


def examine() -> Report:
    report = Report()
    _check_machine(report)
    if _check_packages(report):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # a pool's warnings would repeat the report
            devices, has_mig = _find_devices(report)
            for device in devices:
                _check_device(report, device)
            working = [found.device for found in report.devices if found.works]
            if len(working) > 1:
                _check_together(report, working, has_mig)
    return report


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m gpupool",
        description="Start a worker on each GPU, try them all together, and say how to fix whatever is wrong. "
        "The exit status is 1 if anything is.",
        epilog="To run a file of shell commands, each on one GPU, see `%(prog)s run --help`.",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    as_json = parser.parse_args(arguments).json
    report = examine()
    print(report.as_json() if as_json else report.as_text())
    return 1 if report.problems else 0
