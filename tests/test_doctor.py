"""`python -m gpupool`."""

import json
import sys

import pytest
import torch

from gpupool import _doctor
from gpupool._launch import discovery
from gpupool._os import machine
from tests.support.scripts import run_python
from tests.support.tasks import throw


@pytest.fixture
def examine(monkeypatch, capsys):
    """Checks a machine with no GPU, in this process. Returns the exit status and the text."""
    monkeypatch.setattr(discovery, "find_gpus", lambda launcher: discovery.GPUs([], "torch finds no GPU"))
    monkeypatch.setattr(discovery, "has_unused_gpu", lambda environment: False)
    monkeypatch.setattr(_doctor, "_SAMPLE_BYTES", 1 << 20)
    return lambda *arguments: (_doctor.main(arguments), capsys.readouterr().out)


def only_problem(examine):
    status, text = examine("--json")
    report = json.loads(text)
    assert (status, report["ok"]) == (1, False)
    (problem,) = report["problems"]
    return problem["what"], problem["fix"]


def test_the_command_prints_only_json():
    done = run_python("-m", "gpupool", "--json", CUDA_VISIBLE_DEVICES="")
    report = json.loads(done.stdout)
    assert done.stderr == ""
    assert report["ok"] and report["problems"] == []
    assert report["versions"]["torch"] == torch.__version__
    (device,) = report["devices"]
    assert device["device"] == "cpu" and device["works"] and device["copy_rate"] > 0


def test_no_gpu_is_no_error(examine):
    status, text = examine()
    assert status == 0
    assert all(words in text for words in (torch.__version__, "No GPU", "works", "GB/s", "All is well"))


@pytest.mark.parametrize(
    ("why", "advice"),
    [
        ("torch 2.5.0+cpu was built without CUDA", "pytorch.org"),
        ("The NVIDIA driver on your system is too old", "Update the GPU's driver"),
        ("CUDA_VISIBLE_DEVICES is '7'", "Unset"),
        ("torch finds no GPU", "nvidia-smi"),
    ],
)
def test_a_gpu_that_torch_cannot_use(examine, monkeypatch, why, advice):
    monkeypatch.setattr(discovery, "find_gpus", lambda launcher: discovery.GPUs([], why))
    monkeypatch.setattr(discovery, "has_unused_gpu", lambda environment: True)
    what, fix = only_problem(examine)
    assert why in what and advice in fix


def test_a_gpu_whose_worker_cannot_start_does_not_end_the_check(examine, monkeypatch):
    monkeypatch.setattr(discovery, "find_gpus", lambda launcher: discovery.GPUs(["-1", "-1"]))
    status, text = examine()
    assert status == 1 and text.count("FAILED") == text.count("Fix:") == 2
    assert "the worker on cuda:1 failed" in text and "All is well" not in text


def test_a_search_for_gpus_that_dies(examine, monkeypatch):
    monkeypatch.setattr(discovery, "find_gpus", lambda launcher: throw(RuntimeError("died or hung")))
    what, fix = only_problem(examine)
    assert "died or hung" in what and "nvidia-smi" in fix


def test_a_worker_that_hangs_is_ended(examine, monkeypatch, gate):
    monkeypatch.setattr(_doctor, "_copy_rate", lambda executor: executor.submit(gate.hold).result(0))
    assert "no answer" in only_problem(examine)[0]


def test_wrong_values_are_noticed(examine, monkeypatch):
    monkeypatch.setattr(torch, "neg", torch.abs)
    assert "wrong values" in only_problem(examine)[0]


def test_a_package_that_will_not_load(examine, monkeypatch):
    monkeypatch.setitem(sys.modules, "threadpoolctl", None)
    status, text = examine()
    assert status == 1 and "pip install --force-reinstall threadpoolctl" in text


def test_a_bad_setting(examine, monkeypatch):
    monkeypatch.setenv("GPUPOOL_MAX_LOCKED", "plenty")
    what, fix = only_problem(examine)
    assert "plenty" in what and "Unset GPUPOOL_MAX_LOCKED" in fix


def test_too_little_memory(examine, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 300_000_000)
    what, fix = only_problem(examine)
    assert "300.0 MB" in what and "memory limit" in fix
