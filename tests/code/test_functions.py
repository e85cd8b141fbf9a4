"""How functions travel, and the surroundings that they find."""

import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.tasks import on_every_worker

pytestmark = pytest.mark.contract


def test_a_closure_is_taken_anew_at_every_submit(solo):
    def scaled(x, offset=1, *, sign=-1):
        return sign * (factor * x + offset)

    futures = []
    for factor in range(3):  # noqa: B007
        futures.append(solo.submit(scaled, 10))
    assert [future.result() for future in futures] == [-1, -11, -21]


def test_a_function_can_be_recursive_and_return_a_function(solo):
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert solo.submit(lambda n: lambda k: factorial(n) + k, 5).result()(1) == 121


def test_a_module_is_found_on_the_current_path_and_imported_afresh(solo, tmp_path, monkeypatch):
    solo.submit(int).result()
    (tmp_path / "late_module.py").write_text("origin = 'file'\ndef read(): return origin\n")
    monkeypatch.syspath_prepend(tmp_path)
    import late_module

    try:
        late_module.origin = "caller"
        assert solo.submit(late_module.read).result() == "file"
    finally:
        del sys.modules["late_module"]


def test_a_task_runs_in_the_folder_where_it_was_submitted(solo, gate, tmp_path, monkeypatch):
    solo.submit(gate.hold)
    futures = []
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        Path("name.txt").write_text(name)
        futures.append(solo.submit(Path("name.txt").read_text))
    gate.open()
    assert [future.result() for future in futures] == ["first", "second"]


def test_a_data_loader_with_workers_runs_inside_a_task(solo):
    def task():
        return torch.cat(list(torch.utils.data.DataLoader(range(8), batch_size=2, num_workers=1)))

    assert solo.submit(task).result().tolist() == list(range(8))


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.rand(1, dtype=torch.float64).item(), lambda: np.random.rand(), lambda: random.random()],
    ids=["torch", "numpy", "random"],
)
def test_workers_draw_different_numbers(pool, gate, draw):
    first, second = on_every_worker(pool, 2, gate, draw)
    assert first != second
