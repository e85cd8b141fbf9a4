"""The recipes and the checkpoint benchmark, run as a user would run them."""

import re

import pytest

from tests.support.scripts import ROOT, run_python


def run(name, folder):
    return run_python(ROOT / "examples/recipes" / name, cwd=folder).stdout


def figure_after(words, output):
    return float(re.search(rf"{words}: ([\d.]+)", output)[1])


def test_asyncio(tmp_path):
    assert run("with_asyncio.py", tmp_path) == "Roots: [3, 12, 100]\n"


def test_dataloaders(tmp_path):
    assert 0.9 < figure_after("Accuracy", run("dataloaders.py", tmp_path)) <= 1


def test_grid_search(tmp_path):
    pytest.importorskip("sklearn")
    output = run("grid_search.py", tmp_path)
    assert figure_after("Best accuracy", output) > 0.9 and "{'lr': 1.0, 'steps': 100}" in output


def test_optuna(tmp_path):
    pytest.importorskip("optuna")
    assert figure_after("Best loss of 12 trials", run("optuna_trials.py", tmp_path)) < 0.05


def test_the_checkpoint_benchmark(tmp_path):
    arguments = "--tasks", 4, "--repeats", 1, "--seconds", 0.001, "--items", 600
    output = run_python(ROOT / "benchmarks/checkpoints.py", *arguments, cwd=tmp_path).stdout
    assert len(re.findall(r"[\d.]+ times as long", output)) == 2
    assert len(re.findall(r"bytes each", output)) == 4
    assert list(tmp_path.iterdir()) == []
