"""The fixtures that every test may use, and the check that follows each file of tests."""

import contextlib
import functools
import gc
import itertools
import signal
import warnings

import pytest
import torch
from hypothesis import settings

from gpupool import GPUPoolExecutor
from tests.support import leaks
from tests.support.cells import cell, new_module  # noqa: F401
from tests.support.gates import Gate, eventually
from tests.support.predictors import fork, serve  # noqa: F401

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
# A shell has a background job ignore Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def has_gpu():
    """This loads the driver, but makes no context: the tests' process stays a caller that never started CUDA."""
    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module")
def pool():
    """Two workers on the default device: the GPU where there is one."""
    with GPUPoolExecutor(2) as executor:
        yield executor


@pytest.fixture(scope="module")
def solo():
    """One worker on the default device."""
    with GPUPoolExecutor(1) as executor:
        yield executor


@pytest.fixture(scope="module")
def on_cpu():
    """One worker whose arguments stay in the memory that they came in."""
    with GPUPoolExecutor(1, devices="cpu") as executor:
        yield executor


# Autouse puts it before `gates`, so the gates open before these pools are waited for.
@pytest.fixture(autouse=True)
def new_pool():
    """Makes pools, on the CPU unless told otherwise, and shuts them down at the end."""
    with contextlib.ExitStack() as stack:

        def make(max_workers=1, *, devices="cpu", **options):
            executor = GPUPoolExecutor(max_workers, devices=devices, **options)
            stack.callback(executor.shutdown, cancel_futures=True)
            return executor

        yield make


@pytest.fixture
def caller_without_gpu(monkeypatch):
    """Libraries choose the CPU here, and the GPU in a worker. Lightning and torch's compiler would start CUDA."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture
def notices():
    """Lists the warnings so far that hold all the words given. Python hides no repeat of one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def mentioning(*words):
            texts = [str(warning.message) for warning in caught if issubclass(warning.category, RuntimeWarning)]
            return [text for text in texts if all(word in text for word in words)]

        yield mentioning


@pytest.fixture
def gates(tmp_path):
    """Makes gates, and opens them all at the end so that a failed test holds no worker."""
    made, numbers = [], itertools.count()

    def make():
        made.append(Gate(tmp_path / f"gate{next(numbers)}"))
        return made[-1]

    yield make
    for gate in made:
        gate.open()


@pytest.fixture
def gate(gates):
    return gates()


@pytest.fixture(scope="module", autouse=True)
def nothing_left_behind():
    """Each file of tests ends with the workers, descriptors and shared memory that it began with."""
    has_gpu()  # opens the driver's files for good, as a test's own `backward` would
    workers, descriptors, memory = leaks.workers(), leaks.descriptors(), leaks.shared_memory()
    yield

    def left():
        gc.collect()
        opened = leaks.descriptors() - descriptors
        # The idle fork server stays, and with it one socket and its log.
        if len(opened) <= 2 * len(leaks.fork_servers()):
            opened = set()
        return (leaks.workers() - workers) | opened | (leaks.shared_memory() - memory)

    try:
        eventually(lambda: not left(), patience=10)
    except AssertionError:
        pytest.fail(f"left behind: {left()}")
