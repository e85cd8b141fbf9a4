"""Tasks that travel by name, and so are the same function in a script and in a test."""

import uuid
from pathlib import Path

import numpy as np
import torch

from tests.support.gates import eventually


def stamp(*args):
    """Different at every call, so an equal result is a reused one."""
    return uuid.uuid4().hex


def stamp_unless_blocked(folder, number):
    """Fails, or waits, for as long as `folder` has a file that says so."""
    if Path(folder, f"fail-{number}").exists():
        raise ValueError(number)
    eventually(lambda: not Path(folder, f"wait-{number}").exists(), "leave to go on")
    return stamp()


def awkward_items():
    """Values whose pickles differ between runs."""
    words = {"alpha", "beta", "gamma", "delta", "epsilon"}
    return [words, {"tags": frozenset(words)}, torch.arange(6.0), np.arange(6), torch.ones(2, dtype=torch.bfloat16)]
