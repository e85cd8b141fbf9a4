"""Ordinary programs with real libraries give the same through a pool as in a plain loop.

Each file in `programs/` is a notebook. Its first cell is set-up, and each later one is a program that assigns `result`.
A program has two executors, `ex` and `ex_all` (with `to_device="all"`), a folder `tmp`, and `device()` for its tasks.
"""

import ast
import os
import re
import sys
import warnings
from collections.abc import Mapping
from concurrent.futures import Executor, Future
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from gpupool import GPUPoolExecutor, current_worker


def programs():
    for path in sorted(Path(__file__).with_name("programs").glob("*.py")):
        setup, *parts = re.split(r"^# %% (.+)\n", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
        for title, source in zip(parts[::2], parts[1::2], strict=True):
            yield pytest.param(setup, source, id=f"{path.stem.removeprefix('with_')}: {title}")


def device():
    worker = current_worker()
    return worker.device if worker else torch.device("cpu")


class PlainLoop(Executor):
    """Calls each function at once, on the caller's own objects."""

    def __init__(self, initializer=None):
        if initializer:
            initializer()

    def submit(self, function, /, *args, **kwargs):
        future = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


@pytest.fixture(scope="module")
def everything():
    with GPUPoolExecutor(1, to_device="all") as executor:
        yield executor


@pytest.fixture
def comparable(caller_without_gpu, monkeypatch):
    """The GPU computes as precisely as the CPU, and no program leaves anything to the next."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setitem(sys.modules, "mpi4py", None)  # or Lightning starts MPI, which never closes its sockets
    with mock.patch.dict(os.environ):  # Lightning and accelerate leave their settings there
        yield


def skip_without_imports(source):
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", node.names[0].name)
            pytest.importorskip(module.partition(".")[0])


def assert_same(got, expected, path="result"):
    assert type(got) is type(expected), path
    if isinstance(expected, torch.Tensor | np.ndarray | np.floating | float):
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4, msg=lambda text: f"{path}: {text}")
    elif isinstance(expected, Mapping):
        assert list(got) == list(expected), path
        for key in expected:
            assert_same(got[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), path
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    elif type(expected).__module__.startswith("pandas"):
        assert got.equals(expected), path  # which compares dtypes too
    else:
        assert got == expected, path


@pytest.mark.parametrize(("setup", "source"), list(programs()))
def test_a_program_gives_what_a_plain_loop_gives(pool, everything, comparable, cell, tmp_path, setup, source):
    skip_without_imports(setup + source)

    def run(folder, **executors):
        folder.mkdir()
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            cell(setup, tmp=folder, device=device, **executors)
            cell(source)
        return vars(cell.main).pop("result"), {str(one.message) for one in caught if one.category is RuntimeWarning}

    # The pool goes first, so that it gains nothing from what the loop leaves in this process.
    got, alarms = run(tmp_path / "pool", ex=pool, ex_all=everything, GPUPoolExecutor=GPUPoolExecutor)
    expected, own_alarms = run(tmp_path / "loop", ex=PlainLoop(), ex_all=PlainLoop(), GPUPoolExecutor=PlainLoop)
    assert_same(got, expected)
    # Whether a global is slow to pickle depends on the machine.
    assert not [alarm for alarm in alarms - own_alarms if "costs every submit" not in alarm]
    assert not torch.cuda.is_initialized()
