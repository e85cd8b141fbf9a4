"""Torch's modes: the switches that a call carries from the caller to the worker."""

import operator
from typing import Any

from gpupool._internals.torch_switches import SWITCHES

Modes = tuple[Any, ...]
_QUICK_READERS = [getattr(switch.read, "__wrapped__", switch.read) for switch in SWITCHES]
_call = getattr(operator, "call", lambda function: function())
INFERENCE = 0


def read() -> Modes:
    try:
        return tuple(map(_call, _QUICK_READERS))
    except RuntimeError:
        return tuple([switch.read() for switch in SWITCHES])


def write(modes: Modes) -> None:
    if read() != modes:
        for switch, value in zip(SWITCHES, modes, strict=True):
            if switch.read() != value:
                switch.write(value)


def overlay(base: Modes, before: Modes, after: Modes) -> Modes:
    """`base`, with each switch that moved between `before` and `after` as it is in `after`."""
    return tuple(kept if old == new else new for kept, old, new in zip(base, before, after, strict=True))
