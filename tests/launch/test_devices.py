"""Machines with several GPUs, all of them pretend."""

import types

import numpy as np
import pytest
import torch

from gpupool._launch import discovery
from gpupool._launch.devices import place_workers
from gpupool._options import Options
from gpupool._protocol.messages import GPUCount

CUDA, HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
PINS = {"cuda:0": "5", "cuda:1": "2", "cuda:2": "GPU-ab", "cpu": ""}


def three_gpus():
    return discovery.GPUs(["5", "2", "GPU-ab"])


@pytest.mark.parametrize(
    ("devices", "max_workers", "per_device", "labels"),
    [
        (None, None, None, "cuda:0 cuda:1 cuda:2"),
        (None, 2, None, "cuda:0 cuda:1"),
        ("cuda", 4, None, "cuda:0 cuda:1 cuda:2 cuda:0"),
        ("cuda:0", None, None, "cuda:0"),
        (torch.device("cuda", 1), 2, None, "cuda:1 cuda:1"),
        ([2, 0], None, 2, "cuda:2 cuda:0 cuda:2 cuda:0"),
        ([1, "cuda:1", "cpu", torch.device("cuda:2")], None, None, "cuda:1 cuda:1 cpu cuda:2"),
        (np.array([2]), None, None, "cuda:2"),
        (range(1, 3), None, None, "cuda:1 cuda:2"),
    ],
    ids=str,
)
def test_workers_are_dealt_round_the_devices(devices, max_workers, per_device, labels):
    places = place_workers(devices, Options(max_workers=max_workers, workers_per_device=per_device), three_gpus)
    assert [(place.label, place.entry) for place in places] == [(label, PINS[label]) for label in labels.split()]


@pytest.mark.parametrize("index", [3, -1])
def test_an_index_out_of_range_is_refused_with_the_choices(index):
    with pytest.raises(ValueError, match=r"\[0, 1, 2\]"):
        place_workers([index], Options(), three_gpus)


def test_asking_for_the_cpu_looks_for_no_gpu():
    assert [place.entry for place in place_workers("cpu", Options(max_workers=2), pytest.fail)] == ["", ""]


@pytest.fixture
def find(monkeypatch):
    """`find(count, environment)`: what discovery makes of a torch that sees `count` GPUs."""
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(discovery, "_found", {})
    monkeypatch.setattr(discovery, "_ask_the_driver", lambda environment: [])
    monkeypatch.setattr(discovery, "_probe", lambda launcher: GPUCount(launcher.count, ""))
    return lambda count, environment: discovery.find_gpus(types.SimpleNamespace(count=count, environment=environment))


@pytest.mark.parametrize(
    ("visible", "entries"),
    [
        (None, ["0", "1", "2"]),
        ("3,1", ["3", "1"]),
        ("3, 1", ["3", "1"]),
        ("2,0,-1,1", ["2", "0"]),  # CUDA stops at the first entry that is no GPU
        ("GPU-ab,GPU-cd", ["GPU-ab", "GPU-cd"]),
        ("MIG-GPU-ab/1/0", ["MIG-GPU-ab/1/0"]),
    ],
)
def test_index_k_is_assigned_by_the_kth_visible_entry(find, visible, entries):
    assert find(len(entries), {} if visible is None else {CUDA: visible}).entries == entries


def test_hidden_gpus_are_explained(find):
    assert find(0, {CUDA: ""}) == ([], f"{CUDA} is ''", [])


def test_only_gpus_found_under_the_same_variable_are_remembered(find):
    assert [len(find(count, {}).entries) for count in (0, 4, 1)] == [0, 4, 4]
    assert find(1, {CUDA: "3,9"}).entries == ["3"]


def test_the_hip_variable_counts_only_on_rocm(find, monkeypatch):
    environment = {CUDA: "0,1", HIP: "3,2"}
    assert find(2, environment).entries == ["0", "1"]
    assert discovery.with_gpu_assigned(environment, "1") == {CUDA: "1", HIP: "3,2"}
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert find(2, environment).entries == ["3", "2"]
    assert discovery.with_gpu_assigned(environment, "2") == {CUDA: "2", HIP: "2"}
