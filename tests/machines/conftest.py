"""Simulated machines, and what pools would do on them."""

import os
import types

import pytest

from gpupool._launch.backend import LocalBackend
from gpupool._launch.free import reservations
from gpupool._options import Options
from gpupool._os import affinity
from tests.machines.simulated import Machine


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    return lambda **shape: Machine(monkeypatch, tmp_path / "sys", **shape)


@pytest.fixture
def machine(new_machine):
    """Eight GPUs, four on each of two sockets of 32 cores."""
    return new_machine()


@pytest.fixture
def nvml(machine, monkeypatch):
    """NVML on that machine, which a waiting pool asks often."""
    pynvml = pytest.importorskip("pynvml")
    machine.answer_for(pynvml, monkeypatch)
    monkeypatch.setattr(reservations, "_SECONDS_BETWEEN_LOOKS", 0.01)
    return pynvml


@pytest.fixture
def plan():
    """Makes a pool's back end, which starts no worker, from the executor's arguments."""
    made = []

    def make(devices=None, **options):
        launcher = types.SimpleNamespace(environment=affinity.without_binding(os.environ), close=lambda: None)
        made.append(LocalBackend(launcher, devices, Options(**options)))
        return made[-1]

    yield make
    for backend in made:
        backend.close()
