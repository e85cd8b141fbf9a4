"""Checkpoints that released versions wrote. Each must open whole, so the files are never written again."""

import collections
import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.scripts import run_python

FIXTURES = Path(__file__).parent / "fixtures"
ITEMS = [
    1, 1, -2.5, "text", b"bytes", None, Path("a/b"), (1, [2, {"k": {3, "four"}}]), np.float32(2),
    np.arange(6, dtype="int32").reshape(2, 3).T, torch.arange(4.0), torch.ones(2, dtype=torch.bfloat16),
    collections.OrderedDict(a=1),
]  # fmt: skip


def job(scale, item):
    raise AssertionError("every result is stored")


@pytest.mark.parametrize("version", [1])
def test_a_stored_checkpoint_gives_every_result(solo, tmp_path, version):
    """The job that wrote it numbered its calls, and returned that number, a tensor, an array and the item."""
    path = shutil.copy(FIXTURES / f"format-{version}.checkpoint", tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the source of")
        results = list(solo.map(partial(job, 3), ITEMS, checkpoint=path))
    for index, (item, (number, tensor, array, echo)) in enumerate(zip(ITEMS, results, strict=True)):
        assert number == index
        assert torch.equal(tensor, torch.full((2,), 3.0 * index))
        assert array.tolist() == [index, 3]
        assert type(echo) is type(item)


def test_a_stored_checkpoint_with_our_own_names_resumes_whole_and_without_a_warning(tmp_path):
    """The program makes a warning an error, and prints a random token of each result."""
    stored = FIXTURES / f"format-1-own-names-{sys.implementation.cache_tag}"
    if not stored.exists():
        pytest.skip("its keys hold bytecode, and it was not written with this version of Python")
    folder = shutil.copytree(stored, tmp_path / "stored")
    resumed = run_python(FIXTURES / "own_names.py", folder)
    assert resumed.stdout.splitlines() == (stored / "printed.txt").read_text().splitlines()
